package ebpf

import (
	"bytes"
	"os"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

const hostBTF = "/sys/kernel/btf/vmlinux"

func TestAuditTypesKeepTheKernelsLayout(t *testing.T) {
	info, err := os.Stat(hostBTF)
	testenv.Need(t, err == nil, "a kernel with BTF")
	types, err := AuditTypes(hostBTF)
	if err != nil {
		t.Fatal(err)
	}
	if int64(len(types)) > info.Size()/20 {
		t.Errorf("%d of the kernel's %d bytes were kept", len(types), info.Size())
	}

	task := func(spec *btf.Spec, err error) (s *btf.Struct) {
		if err == nil {
			err = spec.TypeByName("task_struct", &s)
		}
		if err != nil {
			t.Fatal(err)
		}
		return s
	}
	got, want := task(btf.LoadSpecFromReader(bytes.NewReader(types))), task(btf.LoadKernelSpec())
	if got.Size != want.Size || len(got.Members) != len(want.Members) {
		t.Fatalf("got %v, want %v", got, want)
	}
	for i, m := range want.Members {
		if g := got.Members[i]; g.Name != m.Name || g.Offset != m.Offset || g.BitfieldSize != m.BitfieldSize {
			t.Errorf("got the member %v, want %v", g, m)
		}
	}
}
