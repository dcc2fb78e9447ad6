package driver

import (
	"errors"
	"testing"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// Nomad stores a handle, which has only the task's ID by which to find its sandbox.
func TestAHandleOfVersion1NamesItsSandbox(t *testing.T) {
	handle := &pb.TaskHandle{Version: 1, Config: &pb.TaskConfig{Id: "3f2a91c0-0000-4000-8000-000000000000/agent/5b1e07aa"}}
	must(t, checkHandle(handle))
	if got, want := sandboxID(handle.Config.Id), "384fa5893a6691bd"; got != want {
		t.Errorf("the sandbox is %s, want %s", got, want)
	}
	handle.Version = handleVersion + 1
	if err := checkHandle(handle); !errors.Is(err, versioned.ErrNewer) {
		t.Errorf("a later handle gives %v", err)
	}
}
