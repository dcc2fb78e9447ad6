package guest

import (
	"path/filepath"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/pemcert"
)

// This file knows where images keep certificate authorities. It looks in a few
// dozen places and walks no tree, as that would slow every start. It runs in the workload's root.

const (
	// systemBundle is where Go looks first, and Debian's and Alpine's curl and git.
	systemBundle = "/etc/ssl/certs/ca-certificates.crt"
	// debianAnchorDir is read by update-ca-certificates, which slim images get only
	// when the workload installs it.
	debianAnchorDir = "/usr/local/share/ca-certificates"
)

var (
	// openSSLBundles are the default file of Debian's OpenSSL, and that of Alpine's
	// and Node's.
	openSSLBundles = []string{"/usr/lib/ssl/cert.pem", "/etc/ssl/cert.pem"}
	// otherAnchorDirs are Fedora's, SUSE's and Arch's.
	otherAnchorDirs = []string{"/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/etc/ca-certificates/trust-source/anchors"}
)

// findBundles returns the PEM bundles of the system, of conda and of Python's
// certifi, and those that env names.
func findBundles(env map[string]string) []string {
	paths := slices.Concat(pemcert.Bundles(), openSSLBundles)
	for name := range trustVariables {
		paths = append(paths, env[name])
	}
	for _, prefix := range existing(append(prefixes(env), env["VIRTUAL_ENV"])...) {
		paths = append(paths, prefix+"/ssl/cacert.pem")
		for _, packages := range glob(prefix + "/lib/python3*/*-packages") {
			paths = append(paths, packages+"/certifi/cacert.pem", packages+"/pip/_vendor/certifi/cacert.pem")
		}
	}
	return existing(paths...)
}

// findKeystores returns the default trust store of each Java runtime.
func findKeystores(env map[string]string) []string {
	paths := []string{"/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts"}
	homes := slices.Concat(prefixes(env), []string{env["JAVA_HOME"]}, glob("/usr/lib/jvm/*"), glob("/opt/java/*"))
	for _, home := range existing(homes...) {
		// Java prefers jssecacerts where there is one. Up to version 8, a JDK has both under jre.
		for _, dir := range existing(home+"/lib/security", home+"/jre/lib/security") {
			paths = append(paths, dir+"/cacerts", dir+"/jssecacerts")
		}
	}
	return existing(paths...)
}

// prefixes returns where the programs on PATH are installed: /opt/venv for /opt/venv/bin.
func prefixes(env map[string]string) (dirs []string) {
	for _, bin := range filepath.SplitList(env["PATH"]) {
		dirs = append(dirs, filepath.Dir(filepath.Clean(bin)))
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
}

// existing returns, once each, the files to which absolute paths lead.
func existing(paths ...string) (found []string) {
	for _, path := range paths {
		if !filepath.IsAbs(path) {
			continue
		}
		if target, err := filepath.EvalSymlinks(path); err == nil && !slices.Contains(found, target) {
			found = append(found, target)
		}
	}
	return found
}

func glob(pattern string) []string {
	matches, _ := filepath.Glob(pattern) // a prefix that is no valid pattern is passed over
	return matches
}
