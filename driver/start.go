package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// progressInterval spaces out progress events, since Nomad keeps only a task's last ten.
const progressInterval = 30 * time.Second

// StartTask returns once the task's sandbox is ready, and leaves WaitTask to release the
// command. Nomad has stored the handle by then, so whatever dies meanwhile, it never
// repeats or disowns a command that ran. After an error Nomad calls nothing more, so
// nothing but a record may be left.
func (d *driver) StartTask(ctx context.Context, req *pb.StartTaskRequest) (*pb.StartTaskResponse, error) {
	n, task := d.node.Load(), req.GetTask()
	// A task whose request cannot be read fails in startSandbox, which opens its logs.
	request, err := n.request(task)
	stored := identifiersOf(task)
	switch {
	case err == nil && request.Spec.ServeRecords:
		stored, err = d.startRecordServer(ctx, task, request)
	case err == nil && request.Spec.Worker != nil:
		err = d.startWorker(ctx, task, request)
	default:
		err = d.startSandbox(ctx, n, task)
	}
	if err != nil {
		return nil, startStatus(err)
	}
	return &pb.StartTaskResponse{Handle: &pb.TaskHandle{Version: handleVersion, State: pb.TaskHandle_RUNNING, Config: stored}}, nil
}

// identifiersOf returns only what identifies a task. Nomad stores a handle unencrypted, so that
// must not have the environment.
func identifiersOf(task *pb.TaskConfig) *pb.TaskConfig {
	return &pb.TaskConfig{Id: task.GetId(), Name: task.GetName(), AllocId: task.GetAllocId()}
}

func (d *driver) startSandbox(ctx context.Context, n *configuredNode, task *pb.TaskConfig) error {
	logs := &logs{task: task}
	defer logs.close()
	// If an earlier start fails, it closes its logs. Nomad stops reading unless ours are open.
	unlock := d.starts.lock(task, func() { _ = logs.open(ctx) })
	defer unlock()
	// If a plugin dies during this call, its successor gets the same call again.
	box, err := n.open(task.GetId())
	if err == nil {
		err = resumeStart(context.WithoutCancel(ctx), box)
	} else if errors.Is(err, fs.ErrNotExist) {
		box, err = d.newSandbox(ctx, n, task, logs)
		_ = logs.open(ctx) // Nomad waits for seconds on logs that were never opened
	}
	n.Records.Publish(ctx, sandboxID(task.GetId()))
	if err != nil {
		return err
	}
	go d.relayNotices(identifiersOf(task), box)
	return nil
}

// resumeStart completes a start that another plugin process began.
func resumeStart(ctx context.Context, box *sandbox.Sandbox) error {
	if err := box.Ready(ctx); err != nil {
		return recoverable{errors.Join(err, box.Destroy(ctx))}
	}
	return nil
}

// newSandbox has no deadline: a slow registry is no fault, and the store gives up on a silent one.
func (d *driver) newSandbox(ctx context.Context, n *configuredNode, task *pb.TaskConfig, logs *logs) (*sandbox.Sandbox, error) {
	if err := n.destroyEarlierAttempts(ctx, task, logs); err != nil {
		return nil, recoverable{err}
	}
	config, err := n.configForTask(ctx, task)
	if err != nil {
		return nil, err
	}
	if config.Plan.Storage.Setup != nil {
		if err := logs.open(ctx); err != nil {
			return nil, recoverable{err}
		}
	}
	var last image.Progress
	prepared := false
	box, err := n.StartTask(ctx, config, node.Options{
		Progress: func(p image.Progress) {
			if p.Stage != last.Stage || p.Elapsed-last.Elapsed >= progressInterval {
				last = p
				d.announce(task, p.String())
			}
		},
		Say:         func(line string) { d.announce(task, line) },
		SetupOutput: logs.Stderr,
		BeforeSpawn: func(config *sandbox.Config) (sandbox.Stdio, error) {
			prepared = true
			if err := logs.open(ctx); err != nil {
				return sandbox.Stdio{}, recoverable{err}
			}
			d.announce(task, fmt.Sprintf("Starting a %s sandbox; its record is %s", config.Plan.Isolation, config.RecordDir))
			return logs.Stdio, nil
		},
	})
	if err != nil && !prepared && image.Unavailable(err) {
		return nil, recoverable{err}
	}
	return box, err
}

// recoverable marks an error that may be temporary, so that another attempt could succeed.
type recoverable struct{ error }

func (r recoverable) Unwrap() error { return r.error }

// isRecoverable reports whether the task's restart policy applies to a failed start. Any
// other error fails the task.
func isRecoverable(err error) bool {
	_, marked := errors.AsType[recoverable](err)
	return marked || errors.Is(err, wire.NoRoom) || errors.Is(err, service.ErrNoPolicy) || errors.Is(err, snapshot.ErrRegistry)
}

// startStatus puts the error's code in its text, which is all that Nomad shows its callers.
func startStatus(err error) error {
	s, detailErr := status.New(codes.FailedPrecondition, oneLine(wire.EncodeError(err))).WithDetails(&pb.RecoverableError{Recoverable: isRecoverable(err)})
	if detailErr != nil {
		return errors.Join(err, detailErr)
	}
	return s.Err()
}

// destroyEarlierAttempts destroys the sandboxes of a task's earlier attempts. Nomad runs one at a
// time, so it has forgotten them: an agent that ends before it has stored a handle starts
// the task again under a new ID. It never waited for them, so their commands never ran.
func (n *configuredNode) destroyEarlierAttempts(ctx context.Context, task *pb.TaskConfig, logs *logs) error {
	for _, box := range n.SandboxesOf(task.GetAllocId(), task.GetName()) {
		// Nomad stops reading a log when its last writer closes it, and that may be this sandbox.
		if err := logs.open(ctx); err != nil {
			return err
		}
		if err := box.Destroy(ctx); err != nil {
			return fmt.Errorf("remove the task's earlier sandbox: %w", err)
		}
	}
	return nil
}

// startLocks serialises the starts of each task. A plugin can outlive its agent, so a start
// that the old agent asked for may still be running when the new agent asks for the same task.
type startLocks struct{ byTask sync.Map }

// lock calls beforeWaiting if another start holds the task's lock.
func (s *startLocks) lock(task *pb.TaskConfig, beforeWaiting func()) (unlock func()) {
	key, ours := [2]string{task.GetAllocId(), task.GetName()}, make(chan struct{})
	for {
		theirs, busy := s.byTask.LoadOrStore(key, ours)
		if !busy {
			return func() {
				s.byTask.Delete(key)
				close(ours)
			}
		}
		beforeWaiting()
		<-theirs.(chan struct{})
	}
}
