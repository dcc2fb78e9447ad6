package driver

import (
	"context"
	"errors"
	"io/fs"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// handleVersion is the format of a task's handle, which only names the task.
const handleVersion = 1

// StartTask returns once the task's sandbox is ready, and leaves WaitTask to start the
// command. Nomad has stored the handle by then, so whatever dies meanwhile, it never
// repeats or disowns a command that ran. After an error Nomad calls nothing more, so
// nothing but a record may be left.
func (d *driver) StartTask(ctx context.Context, req *pb.StartTaskRequest) (*pb.StartTaskResponse, error) {
	node, task := d.node.Load(), req.GetTask()
	// Nomad stores the handle unencrypted, so it gets no environment.
	brief := &pb.TaskConfig{Id: task.GetId(), Name: task.GetName(), AllocId: task.GetAllocId()}
	started := &pb.StartTaskResponse{Handle: &pb.TaskHandle{Version: handleVersion, State: pb.TaskHandle_RUNNING, Config: brief}}
	if isWorker, err := d.startWorker(ctx, task); err != nil {
		return nil, startStatus(err)
	} else if isWorker {
		return started, nil
	}
	logs := &logs{task: task}
	defer logs.close()
	// If the start before this one fails, it closes its logs, which must not be the last.
	defer d.starts.await(task, func() { _ = logs.open(ctx) })()
	// If a plugin dies during this call, its successor gets the same call again.
	box, err := node.open(task.GetId())
	if err == nil {
		err = resume(context.WithoutCancel(ctx), box)
	} else if errors.Is(err, fs.ErrNotExist) {
		box, err = d.start(ctx, node, task, logs)
		_ = logs.open(ctx) // Nomad lingers for seconds over logs that were never opened
	}
	node.records.Publish(ctx, sandboxID(task.GetId()))
	if err != nil {
		return nil, startStatus(err)
	}
	go d.relayNotices(brief, box)
	return started, nil
}

// resume sees through a start that another plugin process began.
func resume(ctx context.Context, box *sandbox.Sandbox) error {
	if err := box.Ready(ctx); err != nil {
		return recoverable{errors.Join(err, box.Destroy(ctx))}
	}
	return nil
}

func (d *driver) start(ctx context.Context, node *nodeSettings, task *pb.TaskConfig, logs *logs) (*sandbox.Sandbox, error) {
	if err := node.dropEarlier(ctx, task, logs); err != nil {
		return nil, recoverable{err}
	}
	config, err := node.translate(ctx, task)
	if err != nil {
		return nil, err
	}
	if config.Plan.Storage.Setup != nil {
		if err := logs.open(ctx); err != nil {
			return nil, recoverable{err}
		}
	}
	return d.launch(ctx, node, task, config, logs)
}

// A recoverable error may pass, so the task's restart policy applies. Any other
// fails the task.
type recoverable struct{ error }

func (r recoverable) Unwrap() error { return r.error }

// startStatus puts the error's code in its text, which is all that Nomad shows its callers.
func startStatus(err error) error {
	_, retry := errors.AsType[recoverable](err)
	s, detailErr := status.New(codes.FailedPrecondition, oneLine(wire.EncodeError(err))).WithDetails(&pb.RecoverableError{Recoverable: retry})
	if detailErr != nil {
		return errors.Join(err, detailErr)
	}
	return s.Err()
}
