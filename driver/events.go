package driver

import (
	"context"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// eventBacklog is how many events wait for Nomad before new ones are dropped.
// The audit log has everything regardless.
const eventBacklog = 1024

// TaskEvents never ends by itself: Nomad would call again without a pause.
func (d *driver) TaskEvents(_ *pb.TaskEventsRequest, stream pb.Driver_TaskEventsServer) error {
	for {
		select {
		case <-stream.Context().Done():
			return nil
		case event := <-d.events:
			if err := stream.Send(event); err != nil {
				return err
			}
		}
	}
}

// announce adds a line to the task's events in `nomad alloc status`.
func (d *driver) announce(task *pb.TaskConfig, message string) {
	event := &pb.TaskEvent{
		TaskId:    task.GetId(),
		AllocId:   task.GetAllocId(),
		TaskName:  task.GetName(),
		Timestamp: timestamppb.Now(),
		Message:   oneLine(message),
	}
	select {
	case d.events <- event:
	default:
		d.log.Warn("dropped a task event because Nomad is not reading them", "task", task.GetId())
	}
}

// relayNotices announces what the sandbox has to say, until it ends.
func (d *driver) relayNotices(task *pb.TaskConfig, box *sandbox.Sandbox) {
	if err := box.Notices(context.Background(), func(line string) { d.announce(task, line) }); err != nil {
		d.log.Debug("stopped relaying notices", "task", task.GetId(), "error", err)
	}
}

// oneLine makes text that may quote a workload fit for an operator's terminal,
// and for protobuf, which refuses to carry invalid UTF-8.
func oneLine(text string) string { return printable.String(strings.ReplaceAll(text, "\n", "; ")) }
