// Package testbed is a private world for the end-to-end tests and the demo:
// namespaces with no uplink, hosts with names and certificates, a real Nomad and
// Vault, and a check that sandboxes leave nothing behind.
//
// A program calls [Enter] first, or [Main] from its TestMain. From then on
// nothing that it or its children send can leave the machine.
package testbed

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

const (
	// enteredVariable holds the ID of the process that has made its namespaces.
	enteredVariable = "PADDOCK_TESTBED"
	// runDir holds the testbed's own files, on a tmpfs that ends with it.
	runDir = "/run/testbed"
)

// entered guards everything that would otherwise act on the machine's own network.
var entered bool

var errNotEntered = errors.New("not in a testbed: call testbed.Enter first, as root")

// Enter starts the program again, under the same process ID, in new network and
// mount namespaces, and returns there. It needs root.
//
// Inside, the only name server is the testbed's, /run is empty, and the
// environment names no proxy, Nomad, Vault or Consul.
func Enter() error {
	if os.Geteuid() != 0 {
		return errors.New("making network and mount namespaces needs root")
	}
	if pid := strconv.Itoa(os.Getpid()); os.Getenv(enteredVariable) != pid {
		return reexec(enteredVariable + "=" + pid)
	}
	return setUp(privateRun)
}

// TakeOver makes the whole machine the testbed, so that services which systemd starts are
// in it too. It refuses a machine that has a network device, and is meant for the lab.
func TakeOver() error {
	devices, err := net.Interfaces()
	if err != nil {
		return err
	}
	if len(devices) != 1 {
		return fmt.Errorf("only a machine with no network can be a testbed, and this one has %d devices", len(devices))
	}
	return setUp()
}

func setUp(first ...func() error) error {
	for _, step := range append(first, privateNames, loopbackUp, serveDNS, writeCA) {
		if err := step(); err != nil {
			return fmt.Errorf("set up the testbed: %w", err)
		}
	}
	entered = true
	return nil
}

// Entered reports whether this process is in a testbed.
func Entered() bool { return entered }

// reexec returns only if it fails. Namespaces belong to threads, and exec makes
// the calling thread the whole process.
func reexec(marker string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	env := []string{marker}
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); name != enteredVariable && !pointsOutside(name) {
			env = append(env, entry)
		}
	}
	return thread.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("make network and mount namespaces: %w", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return fmt.Errorf("make mounts private: %w", err)
		}
		// As systemd leaves them. Their peers are only in namespaces that are made from this one.
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
			return fmt.Errorf("make mounts shared: %w", err)
		}
		return syscall.Exec(self, os.Args, env)
	})
}

// pointsOutside reports whether an environment variable may name a service that
// is not the testbed's.
func pointsOutside(name string) bool {
	name = strings.ToUpper(name)
	product, _, _ := strings.Cut(name, "_")
	return strings.HasSuffix(name, "_PROXY") || product == "NOMAD" || product == "VAULT" || product == "CONSUL"
}

// privateRun hides the sockets in /run, through which a query or a request could still leave.
func privateRun() error {
	if err := unix.Mount("testbed", "/run", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
		return fmt.Errorf("mount /run: %w", err)
	}
	return nil
}

// privateNames points name resolution at the testbed.
func privateNames() error {
	if err := os.Mkdir(runDir, 0o755); err != nil {
		return err
	}
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	for name, content := range map[string]string{
		"hosts":         "127.0.0.1 localhost " + hostname + "\n",
		"resolv.conf":   "nameserver " + nameServer + "\n",
		"nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
	} {
		private := filepath.Join(runDir, name)
		if err := os.WriteFile(private, []byte(content), 0o644); err != nil {
			return err
		}
		// Where a file is missing, the resolvers' defaults say the same.
		err := unix.Mount(private, "/etc/"+name, "", unix.MS_BIND, "")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("cover /etc/%s: %w", name, err)
		}
	}
	return nil
}

// ownDevices names the testbed's own network devices.
var ownDevices = map[string]bool{internetVeth: true}

func loopbackUp() error {
	// Besides lo, each tunnel module that is loaded puts a device in a new namespace.
	devices, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, d := range devices {
		ownDevices[d.Name] = true
	}
	return linkUp("lo")
}

// linkUp brings up a device in the calling thread's network and adds addresses to it.
func linkUp(name string, cidrs ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find device %s: %w", name, err)
	}
	for _, cidr := range cidrs {
		addr, err := netlink.ParseAddr(cidr)
		if err != nil {
			return err
		}
		if err := netlink.AddrAdd(link, addr); err != nil {
			return fmt.Errorf("add %s to %s: %w", cidr, name, err)
		}
	}
	return netlink.LinkSetUp(link)
}
