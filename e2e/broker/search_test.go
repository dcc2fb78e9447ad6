//go:build e2e

package broker_test

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestNoSecretIsAnywhere(t *testing.T) {
	begin(t)
	vm := testbed.StrongestIsolation(t, testbed.DefaultProbe)
	testenv.Need(t, vm != plan.Namespace, "a VM among the isolations under test")
	secret, queue := serveAPI(t).issue(t, "default/team", "team"), serveQueue(t, "1h")
	// The upstreams echo their secrets, and the task keeps and prints the replies.
	// The control goes wherever a secret that reached the task could.
	control := "planted" + strings.ToLower(rand.Text()[:12])
	k := job{
		isolation: vm, mhz: cluster.CoreMHz, credentials: "team queue", task: fmt.Sprintf("env { CONTROL = %q }", control),
		script: `curl -sSi https://api.test/$CONTROL https://queue.test/ https://$CONTROL.test/ | tee /tmp/replies; echo done; exec sleep 86400`,
	}.start(t)
	eventually(t, func() error {
		out, _ := k.Output("stdout") // there is none at first
		return lacking(out, "hello team", "you sent Bearer ****", "welcome", "done")
	})

	token := auditedAs(t, "raw.audit", k.accessors()[0])[0].Auth.ClientToken
	wantText(t, token, "hvs.")
	secrets := map[string]string{"the secret": secret, "the token": token}
	for user, password := range queue.passwords.Range {
		secrets["the leased password"] = password.(string)
		secrets["the Basic header"] = base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%s:%s", user, password))
	}
	identity := read(t, shared.Nomad.DataDir, "alloc", k.Alloc.ID, k.Name, "private/paddock.jwt")
	search := func(place string, data []byte) {
		t.Helper()
		if !bytes.Contains(data, []byte(control)) {
			t.Errorf("the search missed the control in %s (%d bytes)", place, len(data))
		}
		for name, value := range secrets {
			if bytes.Contains(data, []byte(value)) {
				t.Errorf("%s is in %s", name, place)
			}
		}
	}

	search("the Nomad client's state", filesUnder(t, shared.Nomad.DataDir))
	search("the Nomad server's state", filesUnder(t, filepath.Join(shared.Nomad.Dir, "server")))
	secrets["the workload identity"] = identity // which Nomad does keep
	search("the guest's environment", []byte(k.sh("env; cat /proc/[0-9]*/environ")))
	search("the guest's files", []byte(k.sh("cd /; tar -c $(ls -A | grep -vxE 'proc|sys|dev') dev/shm")))
	search("the guest's memory", k.machineMemory())
	if gateway := memoryOf(t, k.pid("gateway")); !bytes.Contains(gateway, []byte(secret)) || bytes.Contains(gateway, []byte(token)) || bytes.Contains(gateway, []byte(identity)) {
		t.Error("the gateway should hold the secret that it sends, and neither the token nor the identity")
	}
	search("Paddock's state", filesUnder(t, filepath.Join(shared.Nomad.StateDir, "sandboxes")))

	must(t, syscall.Kill(k.pid("machine"), syscall.SIGKILL))
	e := k.wait()
	if e.Result.Outcome != record.Lost {
		t.Errorf("the outcome of a killed VMM is %s", e.Result.Outcome)
	}
	k.wantRevoked()
	queue.wantNothingLeft(t)
	search("the record", filesUnder(t, e.Record))
	search("the task's events", fmt.Appendf(nil, "%s %+v", e.State, e.Events))
	search("the logs", []byte(e.Stdout+e.Stderr+read(t, shared.Nomad.Dir, "client.log")+read(t, shared.Nomad.Dir, "server.log")+read(t, shared.Nomad.Dir, "vault.log")))
}

// filesUnder returns the content of every file below dir, but a guest's sparse disk.
func filesUnder(t *testing.T, dir string) (all []byte) {
	t.Helper()
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return nil // things come and go
		}
		if info, err := entry.Info(); err == nil && info.Size() < 512<<20 {
			data, _ := os.ReadFile(path)
			all = append(all, data...)
		}
		return nil
	}))
	return all
}

var residentMapping = regexp.MustCompile(`(?m)^([0-9a-f]+)-([0-9a-f]+) rw-.*\n(?:[A-Z].*\n){1,4}?Rss: +[1-9]`)

// machineMemory returns the memory of a VM, or of every process in the namespaces.
func (k task) machineMemory() (all []byte) {
	k.t.Helper()
	id, inside := k.sandbox().ID(), regexp.MustCompile("/(machine|workload)")
	processes, err := testbed.Processes()
	must(k.t, err)
	for _, p := range processes {
		if cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.PID)); p.Sandbox == id && inside.Match(cgroups) {
			all = append(all, memoryOf(k.t, p.PID)...)
		}
	}
	return all
}

// memoryOf returns a process's data, or nothing if it has ended. For a VMM that includes all of the guest's memory.
func memoryOf(t *testing.T, pid int) (all []byte) {
	t.Helper()
	dir := "/proc/" + strconv.Itoa(pid)
	mappings, mappingsErr := os.ReadFile(dir + "/smaps")
	memory, err := os.Open(dir + "/mem")
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
		return nil
	}
	must(t, errors.Join(mappingsErr, err))
	defer memory.Close()
	page, zeros := make([]byte, 64<<10), make([]byte, 64<<10)
	for _, mapping := range residentMapping.FindAllStringSubmatch(string(mappings), -1) {
		start, _ := strconv.ParseInt(mapping[1], 16, 64)
		end, _ := strconv.ParseInt(mapping[2], 16, 64)
		for ; start < end; start += int64(len(page)) {
			n, _ := memory.ReadAt(page[:min(int64(len(page)), end-start)], start) // a device's cannot be read
			if !bytes.Equal(page[:n], zeros[:n]) {
				all = append(all, page[:n]...)
			}
		}
	}
	return all
}
