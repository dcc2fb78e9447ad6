package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

func forwardCommand() *cobra.Command {
	var options clientOptions
	cmd := &cobra.Command{
		Use:   "forward [flags] SANDBOX [[ADDRESS:]PORT:]GUEST_PORT...",
		Short: "Reach a sandbox's ports from this machine",
		Long: `Listen on this machine, and carry connections to ports of a sandbox's localhost, until
interrupted or until the sandbox ends. No port opens on the sandbox's node.

ADDRESS defaults to 127.0.0.1, and PORT to GUEST_PORT. PORT 0 is any that is free.`,
		Example: "  paddock forward dev 8080:80\n  paddock forward --nomad dev 3000 0:5432",
		Args:    cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			return options.use(ctx, args[0], func(box *client.Sandbox) error {
				return forwardPorts(ctx, cmd.OutOrStdout(), box, args[1:])
			})
		},
	}
	options.declare(cmd.Flags())
	return cmd
}

func forwardPorts(ctx context.Context, out io.Writer, box *client.Sandbox, ports []string) error {
	if _, err := box.Guest(ctx); err != nil {
		return err
	}
	for _, text := range ports {
		local, port, err := parseForward(text)
		if err != nil {
			return err
		}
		listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(local))
		if err != nil {
			return fmt.Errorf("%w; to take any free port, write 0:%d", err, port)
		}
		defer listener.Close()
		go box.Forward(ctx, listener, port, sayError)
		fmt.Fprintf(out, "%s -> %s:%d\n", listener.Addr(), printable.String(box.Name), port)
	}

	if err := box.Wait(ctx); err == nil {
		say(box.Name + " has ended")
	} else if ctx.Err() == nil {
		return err
	}
	return nil
}

func parseForward(text string) (local netip.AddrPort, port uint16, err error) {
	outside, inside := text, text
	if i := strings.LastIndexByte(text, ':'); i >= 0 {
		outside, inside = cmp.Or(text[:i], "0"), text[i+1:]
	}
	outside = strings.TrimPrefix(outside, "localhost:")
	if !strings.Contains(outside, ":") {
		outside = "127.0.0.1:" + outside
	}
	local, localErr := netip.ParseAddrPort(outside)
	number, err := strconv.ParseUint(inside, 10, 16)
	if localErr != nil || err != nil || number == 0 {
		return local, 0, fmt.Errorf("%s is not GUEST_PORT, PORT:GUEST_PORT or ADDRESS:PORT:GUEST_PORT, such as 8080:80", text)
	}
	return local, uint16(number), nil
}
