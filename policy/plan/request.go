package plan

import (
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A workload asks for a host with a POST to RequestPath and the host, on port 80 of RequestHost.
// Its gateway answers for that name, which the public DNS never will.
const (
	RequestHost Host   = "paddock.internal"
	RequestPath string = "/request/"
)

// RequestHint tells a workload how to ask for a host.
func RequestHint(entry string) string {
	url := fmt.Sprintf("http://%s%s%s", RequestHost, RequestPath, entry)
	return "to ask a person for it and wait for the answer, run: " + printable.Shell([]string{"curl", "-g", "-d", "YOUR REASON", url})
}
