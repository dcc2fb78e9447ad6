package egress

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The end-to-end tests have OpenSSH on both sides. These have peers that misbehave.

const permitsCat = "user = \"deploy\"\ncommands = [\"cat\"]"

func newSSHKey() ssh.Signer {
	return must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed([]byte(rand.Text() + rand.Text())[:ed25519.SeedSize])))
}

func pin(setting string, key ssh.Signer) string {
	return fmt.Sprintf("%s = [%q]", setting, plan.FormatSSHKey(key.PublicKey()))
}

// An sshHost takes any key of the user deploy.
type sshHost struct {
	address string
	// asked counts the attempts to log in, and ran the commands.
	asked, ran atomic.Int32
}

func listenAsHost(t *testing.T, serve func(net.Conn)) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	return fmt.Sprint("a.test:", listener.Addr().(*net.TCPAddr).Port)
}

func serveSSHHost(t *testing.T, run func(ssh.Conn, ssh.Channel), hostKeys ...ssh.Signer) *sshHost {
	h := new(sshHost)
	config := &ssh.ServerConfig{
		AuthLogCallback: func(ssh.ConnMetadata, string, error) { h.asked.Add(1) },
		PublicKeyCallback: func(conn ssh.ConnMetadata, _ ssh.PublicKey) (*ssh.Permissions, error) {
			if conn.User() != "deploy" {
				return nil, errors.New("no such user")
			}
			return new(ssh.Permissions), nil
		},
	}
	for _, key := range hostKeys {
		config.AddHostKey(key)
	}
	h.address = listenAsHost(t, func(conn net.Conn) {
		server, channels, requests, err := ssh.NewServerConn(conn, config)
		if err != nil {
			return
		}
		go ssh.DiscardRequests(requests)
		for opening := range channels {
			channel, requests, _ := opening.Accept()
			if request := <-requests; request != nil && request.Type == "exec" {
				h.ran.Add(1)
				_ = request.Reply(true, nil)
				run(server, channel)
			}
			_ = channel.Close()
		}
	})
	return h
}

func cat(_ ssh.Conn, channel ssh.Channel) {
	_, _ = io.Copy(channel, channel)
	_, _ = channel.SendRequest("exit-status", false, []byte{0, 0, 0, 0})
}

func storedKey(key crypto.PrivateKey) string {
	return string(pem.EncodeToMemory(must(ssh.MarshalPrivateKey(key, ""))))
}

func startWithSSH(t *testing.T, address string, settings ...string) *testSandbox {
	s := start(t, withCredential(address, append(settings, `protocol = "ssh"`)...))
	s.secret.Store(storedKey(must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))))
	return s
}

// ssh runs a command, and returns its output and status as one text.
func (s *testSandbox) ssh(address, command, input string) string {
	conn, channels, requests, err := ssh.NewClientConn(s.dial(address), address, &ssh.ClientConfig{
		User: "root", HostKeyCallback: func(string, net.Addr, ssh.PublicKey) error { return nil },
	})
	client := ssh.NewClient(must(conn, err), channels, requests)
	defer client.Close()
	session := must(client.NewSession())
	session.Stdin = strings.NewReader(input)
	out, err := session.CombinedOutput(command)
	if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
		return fmt.Sprintf("%s[%d]", out, exit.ExitStatus())
	}
	return string(out) + "[0]"
}

func wantOutput(t *testing.T, got string, phrases ...string) {
	t.Helper()
	if !containsAll(got, phrases) {
		t.Errorf("got %.1000q, want %.200q", got, phrases)
	}
}

func TestSSHHostsMustProveWhoTheyAre(t *testing.T) {
	genuine, ca, rsaKey := newSSHKey(), newSSHKey(), must(rsa.GenerateKey(rand.Reader, 2048))
	rsaHost := must(ssh.NewSignerFromKey(rsaKey))
	certified := func(by ssh.Signer, kind uint32, until uint64, names ...string) ssh.Signer {
		certificate := &ssh.Certificate{Key: genuine.PublicKey(), CertType: kind, ValidPrincipals: names, ValidBefore: until}
		equal(t, "signing", certificate.SignCert(rand.Reader, by), nil)
		return must(ssh.NewCertSigner(certificate, genuine))
	}
	const forever = ssh.CertTimeInfinity
	for name, c := range map[string]struct {
		pin     string
		keys    []ssh.Signer
		refusal string
	}{
		"a pinned key":         {pin("host_keys", genuine), []ssh.Signer{rsaHost, genuine}, ""},
		"a pinned RSA key":     {pin("host_keys", rsaHost), []ssh.Signer{rsaHost, genuine}, ""},
		"a certificate":        {pin("host_cas", ca), []ssh.Signer{genuine, certified(ca, ssh.HostCert, forever, "a.test")}, ""},
		"another key":          {pin("host_keys", genuine), []ssh.Signer{rsaHost}, ssh.FingerprintSHA256(rsaHost.PublicKey())},
		"the CA's own key":     {pin("host_cas", ca), []ssh.Signer{ca}, "no certificate"},
		"a host as a CA":       {pin("host_keys", ca), []ssh.Signer{certified(ca, ssh.HostCert, forever, "a.test")}, "not among"},
		"another CA":           {pin("host_cas", ca), []ssh.Signer{certified(genuine, ssh.HostCert, forever, "a.test")}, "no host certificate"},
		"a user's certificate": {pin("host_cas", ca), []ssh.Signer{certified(ca, ssh.UserCert, forever, "a.test")}, "no host certificate"},
		"another host's":       {pin("host_cas", ca), []ssh.Signer{certified(ca, ssh.HostCert, forever, "b.test")}, "principal"},
		"an expired one":       {pin("host_cas", ca), []ssh.Signer{certified(ca, ssh.HostCert, 1, "a.test")}, "expired"},
	} {
		t.Run(name, func(t *testing.T) {
			h := serveSSHHost(t, cat, c.keys...)
			s := startWithSSH(t, h.address, permitsCat, c.pin)
			s.secret.Store(storedKey(rsaKey))
			out := s.ssh(h.address, "cat", "hello")
			if c.refusal == "" {
				equal(t, "output", out, "hello[0]")
				return
			}
			wantOutput(t, out, c.refusal, "[255]")
			wantOutput(t, s.recorded(func(e record.Event) bool { return e.Type == record.TypeLogin })[0].Reason, c.refusal)
			equal(t, "attempts to log in", h.asked.Load(), 0)
		})
	}
}

func TestSSHServersThatMisbehave(t *testing.T) {
	key := newSSHKey()
	sends := func(text string) string {
		return listenAsHost(t, func(conn net.Conn) {
			_, _ = io.WriteString(conn, text)
			_, _ = io.Copy(io.Discard, conn)
		})
	}
	const hello, ignored = "SSH-2.0-x\r\n", "\x00\x00\x00\x0c\x06\x02\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	for address, want := range map[string]string{
		sends(strings.Repeat("x", 1<<20)):           "version",
		sends(hello + "\x7f\xff\xff\xff\x00"):       "too large",
		sends(hello + strings.Repeat(ignored, 1e5)): "over the limit of 128KiB",
		serveSSHHost(t, func(_ ssh.Conn, channel ssh.Channel) { _, _ = channel.SendRequest("exit-status", false, []byte{1}) }, key).address: "no exit status",
		serveSSHHost(t, func(conn ssh.Conn, channel ssh.Channel) {
			_, _, err := conn.OpenChannel("auth-agent@openssh.com", nil)
			fmt.Fprint(channel, err)
		}, key).address: "unknown channel type",
	} {
		wantOutput(t, startWithSSH(t, address, permitsCat, pin("host_keys", key)).ssh(address, "cat", ""), want, "paddock: ", "[255]")
	}
}

func TestSSHClientsThatMisbehave(t *testing.T) {
	key := newSSHKey()
	h := serveSSHHost(t, cat, key)
	s := startWithSSH(t, h.address, permitsCat, pin("host_keys", key), "max_requests = 1")
	for _, text := range []string{"GET / HTTP/1.1\r\n\r\n", "SSH-" + strings.Repeat("x", 1000), "SSH-2.0-x\r\n\x7f\xff\xff\xff\x00"} {
		conn, before := s.dial(h.address), len(s.recorded(isDenial))
		must(io.WriteString(conn, text))
		_, _ = io.ReadAll(conn) // it may be reset
		equal(t, "denials", len(s.recorded(isDenial)), before+1)
		s.wantDenial("a.test", "takes only SSH")
	}
	wantOutput(t, s.ssh(h.address, "cat "+strings.Repeat("\x01", 200_000), ""), "at most 4KiB", "[126]")
	wantOutput(t, s.ssh(h.address, "cat; id", ""), "which permits cat", "[126]")
	equal(t, "the recorded command", s.recorded(func(e record.Event) bool { return isDenial(e) && len(e.RemoteCommand) == 7 })[0].RemoteCommand, "cat; id")
	equal(t, "attempts to log in", h.asked.Load(), 0)

	large := strings.Repeat("more than a window ", 300_000)
	equal(t, "a large echo", s.ssh(h.address, "cat", large) == large+"[0]", true)
	wantOutput(t, s.ssh(h.address, "cat", ""), "max_requests", "[126]")
	equal(t, "commands", h.ran.Load(), 1)
}

func TestAnSSHLoginIsFinishedThoughTheWorkloadHangsUp(t *testing.T) {
	key, connected, hungUp := newSSHKey(), make(chan struct{}), make(chan struct{})
	config := &ssh.ServerConfig{PublicKeyCallback: func(ssh.ConnMetadata, ssh.PublicKey) (*ssh.Permissions, error) { return new(ssh.Permissions), nil }}
	config.AddHostKey(key)
	login := make(chan error, 1)
	address := listenAsHost(t, func(conn net.Conn) {
		close(connected)
		<-hungUp
		_, _, _, err := ssh.NewServerConn(conn, config)
		login <- err
	})
	conn, channels, requests, err := ssh.NewClientConn(startWithSSH(t, address, permitsCat, pin("host_keys", key)).dial(address), address,
		&ssh.ClientConfig{HostKeyCallback: func(string, net.Addr, ssh.PublicKey) error { return nil }})
	client := ssh.NewClient(must(conn, err), channels, requests)
	defer client.Close()
	session := must(client.NewSession())
	equal(t, "starting", session.Start("cat"), nil)
	<-connected
	equal(t, "closing", session.Close(), nil)
	_ = session.Wait() // for the gateway to close its end
	close(hungUp)
	equal(t, "the login", <-login, nil)
}

func TestNoPartOfARefusedPushReachesAnSSHServer(t *testing.T) {
	key, received := newSSHKey(), make(chan string, 1)
	h := serveSSHHost(t, func(conn ssh.Conn, channel ssh.Channel) {
		input, _ := io.ReadAll(channel)
		received <- string(input)
		cat(conn, channel)
	}, key)
	s := startWithSSH(t, h.address, `user = "deploy"`, agentBranches, pin("host_keys", key))
	for input, refusal := range map[string]string{
		pushOf("refs/heads/agent/x") + "PACK": "",
		"":                                    "",
		pushOf("refs/heads/main") + "PACK":    "may not push",
		pushOf("refs/heads/agent/x", "merge_request.auto_merge"): "push option",
		"ffff" + strings.Repeat("x", 1<<20):                      "cannot be checked",
		pushOf("refs/heads/agent/x")[:60]:                        "cannot be checked",
	} {
		out := s.ssh(h.address, "git-receive-pack 'a/b'", input)
		if refusal == "" {
			equal(t, "what the server got", <-received+out, input+"[0]")
			continue
		}
		wantOutput(t, out, refusal, "[126]")
		s.wantDenial("a.test", refusal)
		equal(t, "what the server got", <-received, "")
	}
}

// A login is what a client signs.
type login struct {
	SessionID             []byte
	Type                  byte
	User, Service, Method string
	HasSignature          bool
	Algorithm             string
	PublicKey             []byte
}

// newSigning returns a session, and the parts of a login to the host that it pins.
func newSigning(host ssh.Signer) (*sshSession, login, gateway.SSHLogin) {
	h := &gatewayHandler{handlerConfig: handlerConfig{Access: newLiveAccess(plan.Access{})}}
	s := &sshSession{session: &session{gatewayHandler: h}, signer: newSSHKey().(ssh.AlgorithmSigner)}
	s.credential.SSH = plan.SSH{User: "deploy", HostKeys: []string{plan.FormatSSHKey(host.PublicKey())}}
	data := login{bytes.Repeat([]byte{7}, 32), 50, "deploy", "ssh-connection", "publickey", true, ssh.KeyAlgoED25519, s.signer.PublicKey().Marshal()}
	return s, data, gateway.SSHLogin{
		Data: ssh.Marshal(data), HostKey: host.PublicKey().Marshal(), HostSignature: ssh.Marshal(must(host.Sign(rand.Reader, data.SessionID))),
	}
}

func TestTheSupervisorSignsOnlyALoginToThePinnedHost(t *testing.T) {
	host, stranger := newSSHKey(), newSSHKey()
	_, _, strangers := newSigning(stranger)
	for name, subvert := range map[string]func(*login, *gateway.SSHLogin){
		"another user":           func(l *login, _ *gateway.SSHLogin) { l.User = "root" },
		"another session":        func(l *login, _ *gateway.SSHLogin) { l.SessionID = make([]byte, 32) },
		"another service":        func(l *login, _ *gateway.SSHLogin) { l.Service = "x" },
		"another method":         func(l *login, _ *gateway.SSHLogin) { l.Method = "hostbased" },
		"another message":        func(l *login, _ *gateway.SSHLogin) { l.Type = 80 },
		"another key":            func(l *login, _ *gateway.SSHLogin) { l.PublicKey = stranger.PublicKey().Marshal() },
		"another algorithm":      func(l *login, _ *gateway.SSHLogin) { l.Algorithm = ssh.KeyAlgoRSASHA256 },
		"another host":           func(_ *login, r *gateway.SSHLogin) { *r = strangers },
		"a stranger's signature": func(_ *login, r *gateway.SSHLogin) { r.HostSignature = strangers.HostSignature },
		"no signature":           func(_ *login, r *gateway.SSHLogin) { r.HostSignature = nil },
	} {
		s, data, request := newSigning(host)
		subvert(&data, &request)
		request.Data = ssh.Marshal(data)
		if answer, err := s.take(gateway.SSHStep{Sign: &request}); err == nil || answer.Signature != nil {
			t.Errorf("%s was signed", name)
		}
	}

	s, _, request := newSigning(host)
	var signature ssh.Signature
	equal(t, "parsing", ssh.Unmarshal(must(s.take(gateway.SSHStep{Sign: &request})).Signature, &signature), nil)
	equal(t, "verifying", s.signer.PublicKey().Verify(request.Data, &signature), nil)
	if _, err := s.take(gateway.SSHStep{Sign: &request}); err == nil {
		t.Error("one command got two logins")
	}
}

func FuzzSSHLogin(f *testing.F) {
	s, data, genuine := newSigning(newSSHKey())
	f.Add(genuine.Data, genuine.HostKey, genuine.HostSignature)
	f.Fuzz(func(t *testing.T, text, key, signature []byte) {
		for _, request := range []gateway.SSHLogin{
			{Data: text, HostKey: genuine.HostKey, HostSignature: genuine.HostSignature},
			{Data: text, HostKey: key, HostSignature: signature},
			{Data: genuine.Data, HostKey: key, HostSignature: signature},
		} {
			var signed login
			_, err := s.sign(request)
			if err == nil && (ssh.Unmarshal(request.Data, &signed) != nil || signed.User != data.User || !bytes.Equal(signed.SessionID, data.SessionID)) {
				t.Errorf("%q was signed", request.Data)
			}
		}
	})
}

func TestAnEditOfThePolicyNarrowsSSH(t *testing.T) {
	key := newSSHKey()
	h := serveSSHHost(t, cat, key)
	const push, anyRepo = "git-receive-pack 'a/b'", "user = \"deploy\"\nrepos = [\"**\"]\n"
	for _, c := range []struct{ before, after, command, refusal string }{
		{permitsCat, strings.Replace(permitsCat, "cat", "id", 1), "cat", "which permits id"},
		{anyRepo + agentBranches, anyRepo + `push_branches = ["agent/y"]`, push, "may not push"},
		{anyRepo, anyRepo + agentBranches, push, "has been given push_branches"},
	} {
		credential := func(settings string) options {
			return withCredential(h.address, `protocol = "ssh"`, pin("host_keys", key), settings)
		}
		// The control has a sandbox of its own, since an edit resets whatever is still closing.
		wantOutput(t, startWithSSH(t, h.address, pin("host_keys", key), c.before).ssh(h.address, c.command, pushOf("refs/heads/agent/x")), "agent/x0000[0]")
		s := startLive(t, credential(c.before))
		s.secret.Store(storedKey(must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))))
		s.access.update(underProfile(credential(c.after).policy, "credentials = [\"key\"]\negress { private = [\"127.0.0.0/8\"] }"))
		wantOutput(t, s.ssh(h.address, c.command, pushOf("refs/heads/agent/x")), c.refusal, "[126]")
	}
}
