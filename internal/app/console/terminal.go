package console

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/gorilla/websocket"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

const (
	// A browser cannot set a WebSocket's headers, so it offers its secret as a second subprotocol.
	terminalProtocol = "paddock-terminal"
	framePeriod      = 25 * time.Millisecond
	maxInput         = 256 << 10
)

func (s *server) serveTerminal(w http.ResponseWriter, r *http.Request) {
	secret := ""
	if offered := websocket.Subprotocols(r); len(offered) == 2 {
		secret = offered[1]
	}
	v, err := s.viewers.signIn(r.Context(), secret)
	if err != nil {
		refuse(w, err)
		return
	}
	socket, err := (&websocket.Upgrader{Subprotocols: []string{terminalProtocol}}).Upgrade(w, r, nil)
	if err != nil {
		return // it has answered
	}
	defer socket.Close()
	socket.SetReadLimit(maxInput)
	ctx, cancel := s.viewers.whileSignedIn(r.Context(), v)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()

	box, err := v.find(ctx, r.FormValue("ref"))
	if err == nil {
		err = v.use(box.Info, func(box *client.Sandbox) error { return runShell(ctx, box, socket) })
	}
	_ = socket.WriteJSON(frame{Ended: printable.String(err.Error())}) // the viewer may have left
}

// runShell returns why the shell has ended. The socket's first message has the terminal's size.
func runShell(ctx context.Context, box *client.Sandbox, socket *websocket.Conn) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var first input
	if err := socket.ReadJSON(&first); err != nil {
		return err
	}
	if err := leavePaused(ctx, box); err != nil {
		return err
	}
	guest, err := box.Guest(ctx)
	if err != nil {
		return err
	}
	shell, err := guest.Start(ctx, interact.Command{
		Argv: []string{"sh", "-c", `exec "$(command -v bash || echo sh)"`}, Env: map[string]string{"TERM": "xterm-256color"},
		Terminal: new(first.size()), Stdin: true, KillOnDisconnect: true,
	})
	if err != nil {
		return err
	}
	defer shell.Close()
	screen, sizes := newScreen(ctx, first.size()), make(chan process.Size)
	go func() { cancel(readInput(ctx, socket, screen, sizes)) }()
	go func() {
		exit, err := shell.Wait(process.IO{Stdin: screen.typed, Stdout: screen, Stderr: screen, Resize: sizes})
		if err == nil {
			err = fmt.Errorf("the shell has ended with status %d", exit.Code)
		}
		cancel(err)
	}()

	for tick := time.Tick(framePeriod); ; <-tick {
		ended := context.Cause(ctx) // before the frame, so that the last has all the output
		if next, changed := screen.nextFrame(); changed {
			if err := socket.WriteJSON(next); err != nil {
				return err
			}
		}
		if ended != nil {
			return ended
		}
	}
}

func readInput(ctx context.Context, socket *websocket.Conn, to *screen, sizes chan<- process.Size) error {
	for {
		var in input
		if err := socket.ReadJSON(&in); err != nil {
			return err
		}
		if err := to.take(in); err != nil {
			return err
		}
		if in.Rows > 0 {
			select {
			case sizes <- in.size():
			case <-ctx.Done():
				return nil
			}
		}
	}
}
