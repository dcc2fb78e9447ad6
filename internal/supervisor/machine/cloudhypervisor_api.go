package machine

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// An object is part of a request to Cloud Hypervisor. The requests here are those
// that v53 to v55 all accept. Defaults differ between them, so whatever matters is
// spelt out.
type object = map[string]any

// A cloudVMM is a running Cloud Hypervisor.
type cloudVMM struct {
	*vmFactory
	running *jail.Process
}

func (c *cloudVMM) process() *jail.Process { return c.running }

func (c *cloudVMM) socket() string { return filepath.Join(c.Dir, apiSocket) }

// boot creates and starts the VM.
func (c *cloudVMM) boot(ctx context.Context, tap *os.File) error {
	if err := c.do(ctx, http.MethodPut, "vm.create", vmConfig(c.vmFactory, false), nil); err != nil {
		return err
	}
	// Only this request takes a descriptor, and a tap by name would need the
	// VMM to be in the sandbox's network.
	if err := c.do(ctx, http.MethodPut, "vm.add-net", netConfig(), tap); err != nil {
		return err
	}
	return c.do(ctx, http.MethodPut, "vm.boot", nil, nil)
}

func (c *cloudVMM) stop(ctx context.Context) error {
	return c.do(ctx, http.MethodPut, "vm.pause", nil, nil)
}

func (c *cloudVMM) resume(ctx context.Context) error {
	return c.do(ctx, http.MethodPut, "vm.resume", nil, nil)
}

func vmConfig(v *vmFactory, restoring bool) object {
	// Only a zone can be a file. It is mapped privately, so clones share what they leave unchanged.
	ram := object{"id": "ram", "size": int64(v.memory), "shared": false, "mergeable": false}
	if restoring {
		ram["file"] = memoryPath
	}
	disks := make([]object, len(v.disks))
	for i, d := range v.disks {
		disks[i] = object{
			"id": d.serial, "serial": d.serial, "path": d.path(),
			"image_type": "Raw", "backing_files": false,
			"readonly": !d.writable, "direct": d.direct(),
			"sparse": false, // or the guest could give back the space we reserved
		}
	}
	config := object{
		"payload": object{
			"kernel": kernelPath, "initramfs": initramfsPath,
			"cmdline": commandLine(agent.OverVsock, "clocksource=kvm-clock"),
		},
		"cpus":   object{"boot_vcpus": v.cpus, "max_vcpus": v.cpus, "nested": false},
		"memory": object{"size": 0, "shared": false, "mergeable": false, "zones": []object{ram}},
		"disks":  disks,
		"vsock":  object{"id": "vsock", "cid": 3, "socket": vsockDir + "/" + vsockName},
		"rng":    object{"src": "/dev/urandom"},
		// Tty is the VMM's standard output, of which the jail keeps the end.
		"serial":          object{"mode": "Tty"},
		"console":         object{"mode": "Off"},
		"landlock_enable": landlockABI() >= 3,
		"landlock_rules":  []object{{"path": exchangeDir, "access": "rw"}},
	}
	if v.hasBalloon() {
		config["balloon"] = object{"size": 0, "deflate_on_oom": false, "free_page_reporting": true}
	}
	return config
}

func netConfig() object {
	return object{
		"id": "net", "mac": guestMAC, "num_queues": 2,
		"offload_csum": true, "offload_tso": true, "offload_ufo": false,
	}
}

// do sends a request, with a file if that is not nil.
func (c *cloudVMM) do(ctx context.Context, method, endpoint string, body object, file *os.File) error {
	conn, err := unixsock.Dial(c.socket())
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		err = roundTrip(conn, method, endpoint, body, file)
	}
	if err != nil {
		return fmt.Errorf("cloud-hypervisor %s: %w", endpoint, cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// roundTrip speaks HTTP itself, as package http cannot attach descriptors.
func roundTrip(conn *net.UnixConn, method, endpoint string, body object, file *os.File) error {
	var content, rights []byte
	if body != nil {
		var err error
		content, err = json.Marshal(body)
		if err != nil {
			return err
		}
	}
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	req, err := http.NewRequest(method, "http://localhost/api/v1/"+endpoint, bytes.NewReader(content))
	if err != nil {
		return err
	}
	var message bytes.Buffer
	if err := req.Write(&message); err != nil {
		return err
	}
	if _, _, err := conn.WriteMsgUnix(message.Bytes(), rights, nil); err != nil {
		return err
	}

	resp, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, 128<<10)), req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(resp.Body, 64<<10))
	if err != nil || resp.StatusCode < http.StatusMultipleChoices {
		return err
	}
	causes := []string{string(reply)}
	_ = json.Unmarshal(reply, &causes) // usually a list, outermost first
	return fmt.Errorf("status %d: %s", resp.StatusCode, strings.Join(causes, ": "))
}
