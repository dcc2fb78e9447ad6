// Command paddock-gateway is a sandbox's one way out. It is embedded in the paddock
// binary, and of no use by itself.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/paddock-sandbox/paddock/internal/gateway"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/sys/heap"
	"github.com/paddock-sandbox/paddock/internal/sys/rawio"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "paddock-gateway:", err)
		os.Exit(1)
	}
}

func run() error {
	if err := seccomp.Gateway().Install(); err != nil {
		return err
	}
	heap.TrimSoon()
	channel, channelErr := inherit(proto.SupervisorFD, net.FileConn)
	tcp, tcpErr := inherit(proto.TCPFD, net.FileListener)
	dns, dnsErr := inherit(proto.DNSFD, net.FilePacketConn)
	syns, synsErr := inherit(proto.SYNsFD, net.FileConn)
	if err := errors.Join(channelErr, tcpErr, dnsErr, synsErr); err != nil {
		return err
	}
	return gateway.Serve(context.Background(), rawio.New(channel.(*net.UnixConn)), tcp, dns, syns.(*net.IPConn))
}

func inherit[Socket any](fd uintptr, adopt func(*os.File) (Socket, error)) (Socket, error) {
	file := os.NewFile(fd, "inherited socket")
	defer file.Close()
	return adopt(file)
}
