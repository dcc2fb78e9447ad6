package driver

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// handleVersion is the format of a task's handle, which only names the task.
const handleVersion = 1

// sandboxID names the sandbox of one attempt at a task. It is short because it
// is part of socket paths.
func sandboxID(taskID string) string {
	sum := sha256.Sum256([]byte(taskID))
	return hex.EncodeToString(sum[:8])
}

// checkHandle refuses a later release's handle, which may name its sandbox in another way.
func checkHandle(handle *pb.TaskHandle) error {
	if err := versioned.Check(int(handle.GetVersion()), handleVersion); err != nil {
		return fmt.Errorf("the task's handle: %w", err)
	}
	return nil
}

// open finds a task's sandbox. The error is fs.ErrNotExist if there is none.
func (n *nodeSettings) open(taskID string) (*sandbox.Sandbox, error) {
	return n.Host.Open(sandboxID(taskID))
}

// taskOf returns as much of a task as an event needs, given its sandbox's labels.
func taskOf(taskID string, labels map[string]string) *pb.TaskConfig {
	return &pb.TaskConfig{Id: taskID, AllocId: labels[service.LabelAlloc], Name: labels[service.LabelTask]}
}
