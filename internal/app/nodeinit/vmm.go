package nodeinit

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/nodeinit/pinned"
	"github.com/paddock-sandbox/paddock/internal/node/doctor"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The major versions of Cloud Hypervisor whose API Paddock speaks.
const oldestVMM, newestVMM = 53, 55

// installVMM installs or checks Cloud Hypervisor, if the operator gave one or the node can use one.
func (s *setup) installVMM(ctx context.Context) error {
	needed := runtime.GOARCH == "amd64" && slices.Contains(s.permitted, plan.CloudHypervisor)
	if !needed && s.CloudHypervisor == "" {
		return nil
	}
	path, err := s.vmmPath(servicePath)
	if err != nil {
		return err
	}
	action, origin := "installed", cmp.Or(s.CloudHypervisor, path)
	switch {
	case exists(path):
		action, err = "kept", s.checkSameVMM(path)
	case s.CloudHypervisor != "":
		err = s.copyVMM(path)
	default:
		err = s.downloadVMM(ctx, path)
	}
	if err != nil {
		return err
	}
	// The copy is what runs, since a downloaded file is seldom executable.
	version, err := vmmVersion(ctx, path)
	if err != nil {
		return fmt.Errorf("%s %w; use the static build at %s", origin, err, pinned.CloudHypervisor.URL)
	}
	s.plugin[keyVMM], s.host.CloudHypervisor = path, path
	s.note(doctor.OK, "Cloud Hypervisor", "%s %s, which is %s", action, path, version)
	return nil
}

// servicePath is the PATH that systemd gives Nomad.
var servicePath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"}

// vmmPath returns the file that the plugin will run as Cloud Hypervisor. With an existing
// block that names none, the plugin takes the first in the directories of searched.
func (s *setup) vmmPath(searched []string) (string, error) {
	const program = "cloud-hypervisor"
	path := cmp.Or(s.plugin[keyVMM], filepath.Join(s.BinDir, program))
	if s.nomad.pluginFile == "" || s.plugin[keyVMM] != "" {
		return path, nil
	}
	if !slices.Contains(searched, s.BinDir) {
		return "", fmt.Errorf("the plugin would not look in %s; add %s = %q to its config in %s", s.BinDir, keyVMM, path, s.nomad.pluginFile)
	}
	for _, dir := range searched {
		if found := filepath.Join(dir, program); exists(found) {
			return found, nil
		}
	}
	return path, nil
}

// checkSameVMM refuses a --cloud-hypervisor that differs from the one at path.
func (s *setup) checkSameVMM(path string) error {
	if s.CloudHypervisor == "" {
		return nil
	}
	given, givenErr := os.ReadFile(s.CloudHypervisor)
	installed, installedErr := os.ReadFile(path)
	if err := errors.Join(givenErr, installedErr); err != nil {
		return err
	}
	if !bytes.Equal(given, installed) {
		return fmt.Errorf("%s exists and differs from %s; remove it to replace it, or leave out --cloud-hypervisor to keep it", path, s.CloudHypervisor)
	}
	return nil
}

func (s *setup) copyVMM(path string) error {
	program, err := os.ReadFile(s.CloudHypervisor)
	if err != nil {
		return err
	}
	return s.files.write(path, 0o755, program)
}

func (s *setup) downloadVMM(ctx context.Context, path string) error {
	err := s.files.create(path, func() error { return pinned.CloudHypervisor.Install(ctx, path) })
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%w; get %s another way, and pass it as --cloud-hypervisor FILE", err, pinned.CloudHypervisor.URL)
	if kvmErr := machine.KVM(); kvmErr != nil {
		return fmt.Errorf("%w\nIt also needs KVM: %w. With --isolation qemu the node needs neither", err, kvmErr)
	}
	return err
}

// vmmVersion runs the program. Its errors are worded to follow the program's name.
func vmmVersion(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return "", fmt.Errorf("does not run on this machine (%w)", err)
	}
	line, _, _ := strings.Cut(string(output), "\n")
	var major, minor int
	if _, err := fmt.Sscanf(line, "cloud-hypervisor v%d.%d", &major, &minor); err != nil {
		return "", fmt.Errorf("is not Cloud Hypervisor: its version is %.80q", line)
	}
	version := fmt.Sprintf("v%d.%d", major, minor)
	if major < oldestVMM || major > newestVMM {
		return "", fmt.Errorf("is %s, and Paddock supports v%d to v%d", version, oldestVMM, newestVMM)
	}
	return version, nil
}
