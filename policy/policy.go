package policy

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Policy is what the operator permits: credentials, and profiles for
// namespaces. The zero value is the absence of a policy.
type Policy struct {
	credentials map[string]plan.Credential
	unusable    map[string][]string // by credential, why its jobs are refused
	profiles    map[string]*profile
	operators   *operators // nil without the block
	hash        string
}

const maxFiles = 256

// A policyFile is one decoded file of a policy.
type policyFile struct {
	source *source
	blocks struct {
		Credentials []credentialBlock `hcl:"credential,block"`
		Profiles    []profileBlock    `hcl:"profile,block"`
		Operators   *operatorsBlock   `hcl:"operators,block"`
	}
}

// Load reads a policy from a file, or from the *.hcl files of a directory. The
// empty path gives the rules that apply without a policy.
func Load(path string) (*Policy, error) {
	if path == "" {
		return &Policy{}, nil
	}
	files, err := Read(path)
	if err != nil {
		return nil, err
	}
	return ParseFiles(files...)
}

// A File is one file of a policy. The name appears in errors.
type File struct {
	Name string
	Text []byte
}

// Read returns the files that [Load] would parse.
func Read(path string) ([]File, error) {
	paths, err := Paths(path)
	if err != nil {
		return nil, fmt.Errorf("read policy: %w", err)
	}
	files := make([]File, len(paths))
	for i, path := range paths {
		files[i].Name = path
		files[i].Text, err = ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("read policy: %w", err)
		}
	}
	return files, nil
}

// Parse reads a policy from one file's contents. The name appears in errors.
func Parse(filename string, src []byte) (*Policy, error) { return ParseFiles(File{filename, src}) }

// ParseFiles reads a policy from all of its files.
func ParseFiles(files ...File) (*Policy, error) {
	decoded, err := decodeFiles(files)
	if err != nil {
		return nil, err
	}
	return assemble(decoded...)
}

func decodeFiles(files []File) ([]policyFile, error) {
	decoded := make([]policyFile, len(files))
	errs := make([]error, len(files))
	for i, f := range files {
		decoded[i].source, errs[i] = decode(f.Name, f.Text, &decoded[i].blocks)
	}
	return decoded, errors.Join(errs...)
}

// Hash identifies what the policy says, whatever its comments, layout and
// division into files. It is empty without a policy.
func (p *Policy) Hash() string { return p.hash }

// isAbsent reports whether the operator has given no policy.
func (p *Policy) isAbsent() bool { return p.hash == "" }

// Paths lists the files of the policy at path, which is a file or a directory.
func Paths(path string) ([]string, error) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, entry := range entries {
		// Editors keep their locks and backups in hidden files.
		if name := entry.Name(); strings.EqualFold(filepath.Ext(name), ".hcl") && name[0] != '.' {
			paths = append(paths, filepath.Join(path, name))
		}
	}
	switch {
	case len(paths) == 0:
		return nil, fmt.Errorf("%s has no *.hcl file", path)
	case len(paths) > maxFiles:
		return nil, fmt.Errorf("%s has %d *.hcl files, more than the limit of %d", path, len(paths), maxFiles)
	}
	return paths, nil
}

// ReadFile reads a file for this package to parse. It stops just past the size limit,
// which is enough for the parser to refuse the file.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, int64(maxFileSize)+1))
}

func assemble(files ...policyFile) (*Policy, error) {
	p := &Policy{credentials: map[string]plan.Credential{}, unusable: map[string][]string{}, profiles: map[string]*profile{}}
	definedIn := map[[2]string]string{}
	define := func(at location, kind, name, file string) {
		if !syntax.Name.MatchString(name) {
			at.reportf("%s is not a name: use letters, digits, -, _ and .", message.Quote(name))
		} else if first, ok := definedIn[[2]string{kind, name}]; ok {
			at.reportf("%q is already defined in %s", name, first)
		}
		definedIn[[2]string{kind, name}] = file
	}

	// Credentials come first, since a profile may name those of any file.
	locations := make([]location, len(files))
	for i, f := range files {
		locations[i] = newRootLocation()
		for at, b := range each(locations[i].field("credential"), f.blocks.Credentials) {
			define(at, "credential", b.Name, f.source.name)
			c := b.parse(at)
			p.credentials[b.Name], p.unusable[b.Name] = c, append(b.notTLS(), b.notHTTP(c)...)
		}
	}
	for i, f := range files {
		p.linkFallbacks(locations[i], f.blocks.Credentials)
	}
	errs := make([]error, len(files))
	for i, f := range files {
		for at, b := range each(locations[i].field("profile"), f.blocks.Profiles) {
			define(at, "profile", b.Name, f.source.name)
			p.profiles[b.Name] = b.parse(at, p.credentials)
		}
		if b := f.blocks.Operators; b != nil {
			define(locations[i].field("operators"), "block", "operators", f.source.name)
			p.operators = b.parse(locations[i].field("operators"))
		}
		errs[i] = f.source.errors(locations[i])
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}

	parts := []any{p.credentials, p.profiles}
	if p.operators != nil { // a policy without the block keeps the hash that its records have
		parts = append(parts, p.operators)
	}
	meaning, err := json.Marshal(parts)
	if err != nil {
		return nil, fmt.Errorf("hash policy: %w", err)
	}
	p.hash = fmt.Sprintf("sha256:%x", sha256.Sum256(meaning))
	return p, nil
}

func names[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
