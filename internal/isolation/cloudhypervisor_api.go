package isolation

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
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/unixsock"
)

// An object is part of a request to Cloud Hypervisor. The requests here are those
// that v53 to v55 all accept. Defaults differ between them, so whatever matters is
// spelt out.
type object = map[string]any

// boot creates and starts the VM of the VMM at socket, and returns the VMM's version.
func boot(ctx context.Context, socket string, v *vm) (version string, err error) {
	conn, err := unixsock.Dial(socket)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	c := vmmClient{conn, bufio.NewReader(conn)}

	var ping struct{ Version string }
	reply, err := c.do(http.MethodGet, "vmm.ping", nil, nil)
	if err == nil {
		err = json.Unmarshal(reply, &ping)
	}
	if err == nil {
		_, err = c.do(http.MethodPut, "vm.create", vmConfig(v), nil)
	}
	if err == nil {
		// Only this request takes a descriptor, and a tap by name would need the
		// VMM to be in the sandbox's network.
		_, err = c.do(http.MethodPut, "vm.add-net", netConfig(), v.tap)
	}
	if err == nil {
		_, err = c.do(http.MethodPut, "vm.boot", nil, nil)
	}
	if err != nil {
		return "", cmp.Or(context.Cause(ctx), err)
	}
	return ping.Version, nil
}

func vmConfig(v *vm) object {
	disks := make([]object, len(v.disks))
	for i, d := range v.disks {
		disks[i] = object{
			"id": d.serial, "serial": d.serial, "path": d.path(),
			"image_type": "Raw", "backing_files": false,
			"readonly": !d.writable, "direct": d.direct,
			"sparse": false, // or the guest could give back the space we reserved
		}
	}
	return object{
		"payload": object{
			"kernel": kernelPath, "initramfs": initramfsPath,
			"cmdline": commandLine(api.OverVsock, "clocksource=kvm-clock"),
		},
		"cpus":   object{"boot_vcpus": v.cpus, "max_vcpus": v.cpus, "nested": false},
		"memory": object{"size": v.memory, "shared": false, "mergeable": false},
		"disks":  disks,
		"vsock":  object{"id": "vsock", "cid": 3, "socket": vsockDir + "/" + vsockName},
		"rng":    object{"src": "/dev/urandom"},
		// Tty is the VMM's standard output, of which the jail keeps the end.
		"serial":          object{"mode": "Tty"},
		"console":         object{"mode": "Off"},
		"landlock_enable": landlockABI() >= 3,
	}
}

func netConfig() object {
	return object{
		"id": "net", "mac": guestMAC, "num_queues": 2,
		"offload_csum": true, "offload_tso": true, "offload_ufo": false,
	}
}

// A vmmClient speaks HTTP on one connection. Package http cannot attach descriptors.
type vmmClient struct {
	conn    *net.UnixConn
	replies *bufio.Reader
}

// do sends a request, with a file if that is not nil, and returns the reply's body.
func (c vmmClient) do(method, endpoint string, body object, file *os.File) ([]byte, error) {
	reply, err := c.roundTrip(method, endpoint, body, file)
	if err != nil {
		return nil, fmt.Errorf("cloud-hypervisor %s: %w", endpoint, err)
	}
	return reply, nil
}

func (c vmmClient) roundTrip(method, endpoint string, body object, file *os.File) ([]byte, error) {
	var content, rights []byte
	if body != nil {
		var err error
		if content, err = json.Marshal(body); err != nil {
			return nil, err
		}
	}
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	req, err := http.NewRequest(method, "http://localhost/api/v1/"+endpoint, bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	var message bytes.Buffer
	if err := req.Write(&message); err != nil {
		return nil, err
	}
	if _, _, err := c.conn.WriteMsgUnix(message.Bytes(), rights, nil); err != nil {
		return nil, err
	}

	resp, err := http.ReadResponse(c.replies, req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(resp.Body, 64<<10))
	if err != nil || resp.StatusCode < http.StatusMultipleChoices {
		return reply, err
	}
	causes := []string{string(reply)}
	_ = json.Unmarshal(reply, &causes) // usually a list, outermost first
	return nil, fmt.Errorf("status %d: %s", resp.StatusCode, strings.Join(causes, ": "))
}
