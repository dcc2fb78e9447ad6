package testbed

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// An SSHServer is OpenSSH's. Its accounts are root, git and deploy, which all have root's ID.
type SSHServer struct {
	log         string
	connections atomic.Int32
	accepted    atomic.Int32
}

// ServeSSH runs sshd with these arguments for each connection to a port. Home is that of every account.
func (h *Host) ServeSSH(t testing.TB, port uint16, home string, args ...string) *SSHServer {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	sshd, err := filepath.EvalSymlinks(testenv.NeedProgram(t, "sshd"))
	check(err)
	dir := t.TempDir()
	s := &SSHServer{log: filepath.Join(dir, "log")}
	// It gets accounts of its own, as `make setup` unpacks it and makes none.
	accounts := []byte("sshd:*:65534:65534::/run/sshd:/bin/false\n")
	for _, user := range []string{"root", "git", "deploy"} {
		accounts = fmt.Appendf(accounts, "%s:*:0:0::%s:/bin/sh\n", user, home)
	}
	check(os.WriteFile(filepath.Join(dir, "passwd"), accounts, 0o644))
	check(os.MkdirAll("/run/sshd", 0o755))
	argv := append([]string{
		"--mount", "sh", "-c", `mount --bind $0/passwd /etc/passwd && exec "$@"`, dir,
		sshd, "-i", "-f", os.DevNull, "-E", s.log, "-oStrictModes=no", "-oPasswordAuthentication=no",
	}, args...)
	// From version 9.8 on, sshd is several programs.
	for option, name := range map[string]string{"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"} {
		path := filepath.Join(sshd, "../../lib/openssh", name)
		if _, err := os.Stat(path); err == nil {
			argv = append(argv, "-o"+option+"="+path)
		}
	}

	listener, err := h.Listen(port)
	check(err)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go s.serve(conn.(*net.TCPConn), argv)
		}
	}()
	return s
}

func (s *SSHServer) serve(conn *net.TCPConn, unshareArgs []string) {
	s.accepted.Add(1)
	s.connections.Add(1)
	defer s.connections.Add(-1)
	defer conn.Close()
	socket, err := conn.File()
	if err != nil {
		return
	}
	defer socket.Close()
	cmd := exec.Command("unshare", unshareArgs...)
	cmd.Stdin, cmd.Stdout = socket, socket
	_ = cmd.Run() // the client reports a failure
}

// Connections counts those that are open.
func (s *SSHServer) Connections() int { return int(s.connections.Load()) }

// Accepted counts all the connections that there have been.
func (s *SSHServer) Accepted() int { return int(s.accepted.Load()) }

// Log returns all that the server has logged.
func (s *SSHServer) Log() string {
	text, _ := os.ReadFile(s.log) // there is none before the first connection
	return string(text)
}
