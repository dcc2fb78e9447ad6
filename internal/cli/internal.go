package cli

import (
	"errors"
	"net"
	"os"

	"github.com/spf13/cobra"

	"github.com/paddock-sandbox/paddock/internal/gateway"
	"github.com/paddock-sandbox/paddock/internal/heap"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/seccomp"
	"github.com/paddock-sandbox/paddock/internal/supervisor"
)

// These are the commands by which Paddock starts its own processes.

func superviseCommand() *cobra.Command {
	return &cobra.Command{
		Use: sandbox.SuperviseCommand, Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error { return supervisor.Main(sandbox.Dir(args[0])) },
	}
}

func gatewayCommand() *cobra.Command {
	return &cobra.Command{
		Use: supervisor.GatewayCommand, Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := seccomp.Gateway().Install(); err != nil {
				return err
			}
			heap.TrimSoon()
			channel, channelErr := inherit(supervisor.GatewaySupervisorFD, net.FileConn)
			tcp, tcpErr := inherit(supervisor.GatewayTCPFD, net.FileListener)
			dns, dnsErr := inherit(supervisor.GatewayDNSFD, net.FilePacketConn)
			if err := errors.Join(channelErr, tcpErr, dnsErr); err != nil {
				return err
			}
			return gateway.Serve(cmd.Context(), channel, tcp, dns)
		},
	}
}

func inherit[Socket any](fd uintptr, adopt func(*os.File) (Socket, error)) (Socket, error) {
	file := os.NewFile(fd, "inherited socket")
	defer file.Close()
	return adopt(file)
}
