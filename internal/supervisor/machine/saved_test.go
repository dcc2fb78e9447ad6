package machine

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// A ram takes writes only within its size.
type ram []byte

func (r ram) WriteAt(p []byte, at int64) (int, error) { return copy(r[at:at+int64(len(p))], p), nil }

func word(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

// migration returns a stream with firmware and two pages of memory, the second at offset.
func migration(offset uint64) (whole, kept []byte) {
	page := bytes.Repeat([]byte{7}, pageSize)
	head := slices.Concat([]byte(migrationMagic+"\x07\x00\x00\x00\x01m\x01\x00\x00\x00\x02\x03ram"), word(4),
		word(3*pageSize|entryBlocks), []byte("\x03ram"), word(2*pageSize), []byte("\x04bios"), word(pageSize), word(entryLast),
		[]byte("\x7e\x00\x00\x00\x02\x03\x00\x00\x00\x02"))
	memory := slices.Concat(word(entryZeroPage), []byte("\x03ram\x00"), word(offset|entryPage|entrySameBlock), page)
	tail := slices.Concat(word(entryPage), []byte("\x04bios"), page, word(entryLast), []byte("devices"))
	return slices.Concat(head, memory, tail), slices.Concat(head, tail)
}

func TestAMigrationIsSplit(t *testing.T) {
	whole, want := migration(pageSize)
	memory := make(ram, 2*pageSize)
	got, err := splitMigration(bytes.NewReader(whole), memory, int64(len(memory)))
	if err != nil || !bytes.Equal(got, want) || memory[pageSize-1] != 0 || memory[pageSize] != 7 {
		t.Fatalf("got %d bytes of state and want %d: %v", len(got), len(want), err)
	}
	for _, offset := range []uint64{2 * pageSize, 1 << 63} {
		outside, _ := migration(offset)
		if _, err := splitMigration(bytes.NewReader(outside), memory, int64(len(memory))); err == nil {
			t.Errorf("a page at %#x was taken", offset)
		}
	}
	for n := 0; n < len(whole)-len("devices"); n += 7 {
		if _, err := splitMigration(bytes.NewReader(whole[:n]), memory, int64(len(memory))); err == nil {
			t.Fatalf("the first %d bytes were taken for the whole", n)
		}
	}
}

func FuzzSplitMigration(f *testing.F) {
	whole, _ := migration(pageSize)
	f.Add(whole)
	f.Fuzz(func(_ *testing.T, stream []byte) {
		_, _ = splitMigration(bytes.NewReader(stream), make(ram, 2*pageSize), 2*pageSize) // which must not panic
	})
}

func TestRangesAreMappedBackToBack(t *testing.T) {
	state := func(inner string) string {
		quoted, _ := json.Marshal(inner)
		return `{"snapshots":{"cpu":18446744073709551615,"memory-manager":{"snapshot_data":{"state":` + string(quoted) + `}}}}`
	}
	saved := state(`{"guest_ram_mappings":[{"file_offset":0,"size":3},{"file_offset":0,"size":2}],"memory_ranges":{"data":[1,2]}}`)
	want := state(`{"guest_ram_mappings":[{"file_offset":0,"size":3},{"file_offset":3,"size":2}],"memory_ranges":{"data":[]}}`)
	if got, err := mapMemory([]byte(saved), 5); err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
	for _, size := range []uint64{4, 6} {
		if _, err := mapMemory([]byte(saved), size); err == nil {
			t.Errorf("5 bytes of ranges were taken for a guest of %d", size)
		}
	}
}

func TestASparseCopyIsExact(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	from, to := filepath.Join(dir, "from"), filepath.Join(dir, "to")
	const size = 5<<20 + 100
	f, err := createSized(from, size)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	want := make([]byte, size)
	for range 60 {
		at := random.IntN(size)
		run := want[at:min(size, at+random.IntN(100_000))]
		copy(run, bytes.Repeat([]byte{byte(random.IntN(3))}, len(run)))
		if _, err := f.WriteAt(run, int64(at)); err != nil {
			t.Fatal(err)
		}
	}
	err = copySparse(t.Context(), to, from, size)
	if got, _ := os.ReadFile(to); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the copy differs: %v", err)
	}
}

func TestAShapeNamesEachDifference(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, shapeFile), []byte(`{"version":1,"shape":{"a":"1","b":"2","c":"3"}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := (Shape{"a": "1", "b": "2", "c": "3"}).checkFits(dir); err != nil {
		t.Error(err)
	}
	if err := (Shape{"a": "0", "b": "2", "c": "4"}).checkFits(dir); err == nil || !strings.Contains(err.Error(), "its a is 1, not 0; its c is 3, not 4;") {
		t.Errorf("got %v", err)
	}
}

func TestSavedMemoryOutlivesAnUpgrade(t *testing.T) {
	dir := t.TempDir()
	stored := `{"version":1,"shape":{"guest agent":"build 01","guest kernel":"6.1.0 (kernel-01)"}}`
	if err := os.WriteFile(filepath.Join(dir, shapeFile), []byte(stored), 0o600); err != nil {
		t.Fatal(err)
	}
	before := Shape{shapeAgentBuild: "build 01", shapeKernel: "6.1.0 (kernel-01)", shapeProtocol: "1"}
	for _, c := range []struct{ name, value, refusal string }{
		{shapeAgentBuild, "build 02", ""},
		{shapeKernel, "6.1.0 (kernel-02)", ""},
		{shapeKernel, "6.1.1 (kernel-01)", "its guest kernel is 6.1.0, not 6.1.1;"},
		{shapeProtocol, "2", "its agent protocol is 1, not 2;"},
	} {
		after := maps.Clone(before)
		after[c.name] = c.value
		if after.Key() == before.Key() {
			t.Errorf("with %s %s, the old boot cache would be used", c.name, c.value)
		}
		err := after.checkFits(dir)
		if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("with %s %s: got %v, want the refusal %q", c.name, c.value, err, c.refusal)
		}
	}
}
