package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// RecoverTask succeeds even if the sandbox is gone, and leaves WaitTask to say
// so. On an error Nomad would run the task again, whatever its restart policy.
func (d *driver) RecoverTask(_ context.Context, req *pb.RecoverTaskRequest) (*pb.RecoverTaskResponse, error) {
	if err := checkHandle(req.GetHandle()); err != nil {
		return nil, err
	}
	task := req.GetHandle().GetConfig()
	if box, err := d.node.Load().open(task.GetId()); err == nil {
		go d.relayNotices(task, box)
	}
	return &pb.RecoverTaskResponse{}, nil
}

func (d *driver) WaitTask(ctx context.Context, req *pb.WaitTaskRequest) (*pb.WaitTaskResponse, error) {
	if w, ok := d.workers.find(req.GetTaskId()); ok {
		return w.await(ctx)
	}
	node := d.node.Load()
	var result record.Result
	box, err := node.open(req.GetTaskId())
	if err == nil {
		err = box.Release(ctx) // Nomad waits only once it has stored the handle
	}
	if err == nil {
		result, err = box.Wait(ctx)
	}
	if errors.Is(err, fs.ErrNotExist) { // destroyed, perhaps on another waiter's word, or lost
		result = node.recordedResult(req.GetTaskId())
	} else if err != nil {
		return nil, err
	}
	node.records.Publish(ctx, sandboxID(req.GetTaskId()))
	exit := exitOf(result)
	if exit.Err == "" && result.Message != "" { // a success that ran into a limit on its way
		d.announce(&pb.TaskConfig{Id: req.GetTaskId(), AllocId: result.Labels[labelAlloc], Name: result.Labels[labelTask]}, result.Message)
	}
	return exit, nil
}

// exitOf puts a result in Nomad's terms. Nomad shows only an error's text, and
// counts a task with an error as failed whatever its exit code.
func exitOf(r record.Result) *pb.WaitTaskResponse {
	exit := &pb.WaitTaskResponse{Result: &pb.ExitResult{
		ExitCode:  int32(r.ExitCode),
		Signal:    int32(r.Signal),
		OomKilled: r.Outcome == record.OOM,
	}}
	switch {
	case r.Outcome != record.Exited:
		exit.Err = oneLine(fmt.Sprintf("%s: %s", r.Outcome, r.Message))
	case r.ExitCode != 0:
		exit.Err = oneLine(r.Message)
	}
	if r.Outcome == record.Killed {
		exit.Result.ExitCode, exit.Result.Signal = record.ExitSignalBase+int32(syscall.SIGKILL), int32(syscall.SIGKILL)
	}
	return exit
}

func (d *driver) StopTask(ctx context.Context, req *pb.StopTaskRequest) (*pb.StopTaskResponse, error) {
	var sig syscall.Signal // the image's choice
	if name := req.GetSignal(); name != "" {
		var err error
		if sig, err = process.ParseSignal(name); err != nil {
			d.log.Warn("stopping with the default signal", "task", req.GetTaskId(), "error", err)
		}
	}
	return &pb.StopTaskResponse{}, d.unlessGone(req.GetTaskId(), func(box *sandbox.Sandbox) error {
		return box.Stop(ctx, sig, req.GetTimeout().AsDuration())
	})
}

func (d *driver) DestroyTask(ctx context.Context, req *pb.DestroyTaskRequest) (*pb.DestroyTaskResponse, error) {
	defer d.workers.byTask.Delete(req.GetTaskId())
	return &pb.DestroyTaskResponse{}, d.unlessGone(req.GetTaskId(), func(box *sandbox.Sandbox) error {
		return box.Destroy(ctx)
	})
}

// unlessGone ends a task's sandbox. One that is gone is no error, on which Nomad
// would retry for minutes.
func (d *driver) unlessGone(taskID string, end func(*sandbox.Sandbox) error) error {
	if w, ok := d.workers.find(taskID); ok {
		w.stop()
		return nil
	}
	box, err := d.node.Load().open(taskID)
	if err == nil {
		err = end(box)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (d *driver) SignalTask(ctx context.Context, req *pb.SignalTaskRequest) (*pb.SignalTaskResponse, error) {
	sig, err := process.ParseSignal(req.GetSignal())
	if err != nil {
		return nil, err
	}
	box, err := d.node.Load().open(req.GetTaskId())
	if err != nil {
		return nil, err
	}
	return &pb.SignalTaskResponse{}, box.Signal(ctx, sig)
}
