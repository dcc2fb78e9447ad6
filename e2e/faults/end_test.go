//go:build e2e

package faults

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestRecordWaitsForRoomOnAFullDisk(t *testing.T) {
	isolation := testbed.AnyIsolation(t, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	disk := filepath.Join(t.TempDir(), "disk")
	unmount, err := testbed.MountDisk(disk, 16)
	must(t, err)
	t.Cleanup(func() { must(t, unmount()) })

	run := local.Command(t, isolation, busybox(t), "--", "sh", "-c", "echo ready; read line; exit 7")
	run.Args[slices.Index(run.Args, run.RecordDir)], run.RecordDir = disk+"/record", disk+"/record"
	input, err := run.StdinPipe()
	must(t, err)
	box := run.Start().Await("ready").Sandbox()

	filler, err := testbed.NewDiskFiller(disk)
	must(t, err)
	defer filler.Close()
	must(t, filler.Fill())
	must(t, input.Close())
	// The sandbox's own disk is the last thing to go before the record is sealed.
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		if _, err := os.Stat(filepath.Join(local.Host().StateDir, "sandboxes", box.ID(), "disk")); err == nil {
			return os.ErrExist
		}
		return nil
	}))
	time.Sleep(time.Second)
	if _, err := record.ReadResult(run.RecordDir); err == nil {
		t.Fatal("the disk had room for the result")
	}
	must(t, filler.Close())
	run.Expect(record.Exited, 7)
}
