package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const apiKey = "e2b_0000000000000000000000000000000000000000" //nolint:gosec // of a server that only the testbed can reach

// A server is a `paddock serve`, spoken to as the E2B SDKs do.
type server struct {
	addr  string
	boxes []remoteBox // that fill has made
}

type remoteBox struct {
	ID    string `json:"sandboxID"`
	Token string `json:"envdAccessToken"`
}

// serve gives sandboxes small disks, since the space of each is reserved. It keeps no spares
// unless the flags ask for some, so that all supervisors are its sandboxes'.
func (b *bench) serve(ctx context.Context, isolation plan.Isolation, flags ...string) (*server, error) {
	keys := b.path("keys")
	if err := os.WriteFile(keys, []byte(apiKey+" max_sandboxes=1000\n"), 0o600); err != nil {
		return nil, err
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &server{addr: free.Addr().String()}
	_ = free.Close()
	argv := slices.Concat([]string{b.paddock, "serve", "--listen", s.addr, "--api-key-file", keys, "--disk", "64MiB", "--spares", "0"}, b.flags(isolation), flags)
	return s, b.daemon(ctx, nil, listening(s.addr), argv...)
}

func listening(addr string) func() error {
	return func() error {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}

// awaitRunning waits until there are count sandboxes, and they have started and settled.
func (b *bench) awaitRunning(ctx context.Context, count int) error {
	const settling = 50 * time.Millisecond
	defer time.Sleep(settling)
	return testbed.Await(ctx, patience, func() error {
		boxes, err := b.host.List()
		if err == nil && len(boxes) != count {
			err = fmt.Errorf("there are %d sandboxes, not %d", len(boxes), count)
		}
		for _, box := range boxes {
			if err == nil {
				err = box.Started(ctx)
			}
		}
		return err
	})
}

// do makes a request such as "GET /sandboxes", with headers given as names and values.
func (s *server) do(ctx context.Context, request string, body []byte, headers ...string) ([]byte, error) {
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(ctx, method, "http://"+s.addr+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode/100 != 2 {
		err = fmt.Errorf("%s: %s: %s", request, resp.Status, reply)
	}
	return reply, err
}

func (s *server) create(ctx context.Context) (box remoteBox, err error) {
	reply, err := s.do(ctx, "POST /sandboxes", []byte(`{"templateID": "base", "timeout": 3600}`), "X-API-Key", apiKey)
	if err == nil {
		err = json.Unmarshal(reply, &box)
	}
	return box, err
}

func (s *server) remove(ctx context.Context, box remoteBox) error {
	_, err := s.do(ctx, "DELETE /sandboxes/"+box.ID, nil, "X-API-Key", apiKey)
	return err
}

// runTrue returns when the command's end has been reported.
func (s *server) runTrue(ctx context.Context, box remoteBox) error {
	const message = `{"process": {"cmd": "/bin/true"}}`
	envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	reply, err := s.do(ctx, "POST /process.Process/Start", envelope,
		"Content-Type", "application/connect+json", "E2b-Sandbox-Id", box.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", box.Token)
	if err == nil && !bytes.Contains(reply, []byte("exit status 0")) {
		err = fmt.Errorf("true did not succeed: %q", reply)
	}
	return err
}

// fill creates or removes idle sandboxes until there are count.
func (s *server) fill(ctx context.Context, count int) error {
	for len(s.boxes) < count {
		box, err := s.create(ctx)
		if err != nil {
			return fmt.Errorf("create sandbox %d: %w", len(s.boxes)+1, err)
		}
		s.boxes = append(s.boxes, box)
	}
	for ; len(s.boxes) > count; s.boxes = s.boxes[1:] {
		if err := s.remove(ctx, s.boxes[0]); err != nil {
			return err
		}
	}
	return nil
}
