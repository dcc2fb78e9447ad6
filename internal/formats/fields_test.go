package formats_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"testing"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/cancelkey"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/store/volume"
)

// types gives what reads each line of fields.jsonl, by its name.
func types() map[string]reflect.Type {
	all := map[string]reflect.Type{
		"sandbox.json":  reflect.TypeFor[sandbox.Manifest](),
		"result.json":   reflect.TypeFor[record.Result](),
		"audit.jsonl":   reflect.TypeFor[record.Event](),
		"manifest.json": reflect.TypeFor[snapshot.Manifest](),
		"disk.json":     reflect.TypeFor[keptdisk.Manifest](),
		"volume.json":   reflect.TypeFor[volume.Info](),
		"batch.json":    reflect.TypeFor[batch.Manifest](),
		"results.jsonl": reflect.TypeFor[batch.Result](),
		"cancel key":    reflect.TypeFor[cancelkey.Key](),
		"list-saved":    reflect.TypeFor[[]control.SavedSandbox](),
		"hold":          reflect.TypeFor[control.Hold](),
		"search line":   reflect.TypeFor[records.Match](),
		"live line":     reflect.TypeFor[records.Live](),
		"exit frame":    reflect.TypeFor[process.Exit](),
	}
	for _, operation := range []map[string]reflect.Type{
		op(control.Started), op(control.Ready), op(control.Release), op(control.Stop), op(control.Signal), op(control.Usage), op(control.AwaitNotice),
		op(control.Exec), op(control.Approvals), op(control.Decide), op(control.Describe), op(control.Amend), op(control.Denials),
		op(control.SetHeaders), op(records.RemoveVolume), op(control.Pause), op(control.SaveAndEnd), op(control.Resume), op(control.Reset), op(control.Snapshot), op(control.ListSnapshots), op(control.RemoveSnapshot),
		op(control.FindImage), op(control.LockImage), op(control.SaveImage), op(interact.BeginStep), op(interact.Export), op(interact.Import),
		download(control.Diff), download(control.Verify),
		op(interact.Start), op(interact.Attach), op(interact.Processes), op(interact.Input), op(interact.Signal), op(interact.Resize),
		op(interact.Stat), op(interact.Mkdir), op(interact.Move), op(interact.Remove), op(interact.List), op(interact.Read), op(interact.Pack),
		op(interact.SetAttributes), op(interact.Write), op(interact.Unpack), op(interact.Watch), op(interact.Changes), op(interact.Unwatch), op(interact.Dial),
		op(control.LeavePaused), op(control.Give), op(control.Obey), op(control.Permit), op(control.SetNetwork), op(control.HostRequests), op(records.Reach), op(records.Spread),
		op(control.CheckMove), op(control.Depart), op(control.Stay), op(records.Expect), op(records.EndMove), op(records.GiveShares), op(records.TakeSaved), download(records.ShareAll),
		op(records.ListDisks), op(records.RemoveDisk),
		op(records.Describe), op(records.Find), op(records.Read), download(records.Search), download(records.ListLive),
		op(records.RemoveSaved), op(trial.Renew), op(trial.Run),
	} {
		maps.Copy(all, operation)
	}
	return all
}

// agentTypes gives what reads each line of agent.jsonl. The operations of package interact
// reach the agent too, and are in fields.jsonl.
func agentTypes() map[string]reflect.Type {
	all := map[string]reflect.Type{
		"audit frame":  reflect.TypeFor[ebpf.Batch](),
		"resize frame": reflect.TypeFor[process.Size](),
		"change frame": reflect.TypeFor[[]interact.Change](),
	}
	for _, operation := range []map[string]reflect.Type{
		op(agent.Hello), op(agent.Prepare), op(agent.Setup), op(agent.Trust), op(agent.PrepareTrust), op(agent.Unpack), op(agent.WriteFile),
		op(agent.Audit), op(agent.Run), op(agent.Signal), op(agent.Finish), op(agent.Layer), op(agent.Sync),
		op(agent.Refresh), op(agent.Freeze), op(agent.Rename), op(agent.Adopt), op(agent.MountVolumes), op(agent.Divert), op(agent.Ports), op(agent.Accept),
		op(agent.FindBaseline), op(agent.OpenWorkspace), op(agent.SaveBaseline), op(agent.Replay), op(agent.EnterWorkspace), op(agent.Protect),
		op(agent.PlaceLayer), op(agent.ReplayOnLayer),
		download(agent.Diff), download(agent.Commits), download(agent.ReadStart), download(agent.ReadBaseline), download(agent.Gather), download(agent.ListTree),
	} {
		maps.Copy(all, operation)
	}
	return all
}

func op[Request, Response any](name wire.Op[Request, Response]) map[string]reflect.Type {
	return map[string]reflect.Type{string(name): reflect.TypeFor[struct {
		Request  Request  `json:"request"`
		Response Response `json:"response"`
	}]()}
}

func download[Request, Summary any](name wire.Download[Request, Summary]) map[string]reflect.Type {
	return op(wire.Op[Request, Summary](name))
}

// fields.jsonl has each stored type and each control operation, with every field set.
func TestNoFieldIsRenamedOrDropped(t *testing.T) {
	checkFields(t, "testdata/1/fields.jsonl", types())
}

// agent.jsonl has each message of an agent in saved memory, with every field set.
func TestTheAgentsMessagesDoNotChange(t *testing.T) {
	checkFields(t, "testdata/1/agent.jsonl", agentTypes())
}

func checkFields(t *testing.T, file string, types map[string]reflect.Type) {
	for _, line := range lines(t, file) {
		var fixture struct {
			Name  string
			Value json.RawMessage
		}
		must(t, json.Unmarshal(line, &fixture))
		t.Run(fixture.Name, func(t *testing.T) {
			if types[fixture.Name] == nil {
				t.Fatal("nothing has that name any more")
			}
			v := reflect.New(types[fixture.Name]).Interface()
			must(t, json.Unmarshal(fixture.Value, v))
			wantWhole(t, fixture.Value, v)
		})
	}
}

// wantWhole checks that a value has all that the JSON from which it was read has.
func wantWhole(t *testing.T, stored []byte, v any) {
	t.Helper()
	again, err := json.Marshal(v)
	must(t, err)
	kept := leaves(t, again)
	for path, want := range leaves(t, stored) {
		if got, ok := kept[path]; !ok || got != want {
			t.Errorf("%s was stored as %v, and is read as %v", path, want, got)
		}
	}
}

// leaves returns the plain values of a JSON text, by their paths.
func leaves(t *testing.T, text []byte) map[string]any {
	found := map[string]any{}
	var walk func(path string, v any)
	walk = func(path string, v any) {
		switch v := v.(type) {
		case map[string]any:
			for key, member := range v {
				walk(path+"."+key, member)
			}
		case []any:
			for i, item := range v {
				walk(fmt.Sprintf("%s[%d]", path, i), item)
			}
		default:
			found[path] = v
		}
	}
	var top any
	must(t, json.Unmarshal(text, &top))
	walk("", top)
	return found
}
