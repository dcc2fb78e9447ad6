package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// handleVersion is the format of a task's handle, which only names the task.
const handleVersion = 1

// StartTask returns once the task's command runs. After an error Nomad calls
// nothing more, so nothing but a record may be left.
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
	defer d.starts.await(task)()
	// If a plugin dies during this call, its successor gets the same call again.
	box, err := node.open(task.GetId())
	if err == nil {
		err = resume(context.WithoutCancel(ctx), box)
	} else if errors.Is(err, fs.ErrNotExist) {
		box, err = d.start(ctx, node, task)
	}
	node.records.Publish(ctx, node.sandboxOf(task.GetId()))
	if err != nil {
		return nil, startStatus(err)
	}
	go d.relayNotices(brief, box)
	return started, nil
}

// resume sees through a start that another plugin process began.
func resume(ctx context.Context, box *sandbox.Sandbox) error {
	if err := box.Started(ctx); err != nil {
		return recoverable{errors.Join(err, box.Destroy(ctx))}
	}
	return nil
}

func (d *driver) start(ctx context.Context, node *node, task *pb.TaskConfig) (_ *sandbox.Sandbox, err error) {
	logs := &logs{task: task}
	defer logs.close(ctx)

	// Once a sandbox exists, the end of the agent must not destroy it: its command may
	// have started, and only the sandbox can say so to the next agent.
	lasting := context.WithoutCancel(ctx)
	if box, err := node.adopt(lasting, task, logs); err != nil {
		return nil, recoverable{err}
	} else if box != nil {
		d.announce(task, "Taking over the sandbox that was started before Nomad restarted; its record is "+box.RecordDir())
		return box, nil
	}
	config, err := node.translate(ctx, task)
	if err != nil {
		return nil, err
	}
	release, err := d.quota.reserve(node.host, config)
	if err != nil {
		return nil, err
	}
	defer release()
	config.Forbidden = d.agent.endpoints()
	if config.Plan.Storage.Setup != nil {
		if err := logs.open(ctx); err != nil {
			return nil, recoverable{err}
		}
	}
	letGo, err := d.prepare(ctx, node, task, &config, logs.Stderr)
	if err != nil {
		return nil, err
	}
	defer letGo()

	if config.RecordDir, err = node.reserveRecord(task); err != nil {
		return nil, err
	}
	if err := logs.open(ctx); err != nil {
		return nil, recoverable{err}
	}
	d.announce(task, fmt.Sprintf("Starting a %s sandbox; its record is %s", config.Plan.Isolation, config.RecordDir))
	return node.host.Start(lasting, config, logs.Stdio)
}

// A recoverable error may pass, so the task's restart policy applies. Any other
// fails the task.
type recoverable struct{ error }

func startStatus(err error) error {
	_, retry := errors.AsType[recoverable](err)
	s, detailErr := status.New(codes.FailedPrecondition, oneLine(err.Error())).WithDetails(&pb.RecoverableError{Recoverable: retry})
	if detailErr != nil {
		return errors.Join(err, detailErr)
	}
	return s.Err()
}
