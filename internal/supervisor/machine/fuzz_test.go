package machine

import (
	"bufio"
	"encoding/json"
	"strings"
	"testing"
)

func FuzzMonitorReplies(f *testing.F) {
	f.Add(`{"QMP": {}}` + "\n" + `{"event": "STOP"}` + "\n" + `{"return": {"status": "completed"}}`)
	f.Add(`{"return": {"status": "failed", "error-desc": "full"}}`)
	f.Add(`{"error": {"desc": "no"}, "return": {}}`)
	f.Fuzz(func(t *testing.T, replies string) {
		m, qemu, err := newMonitor(0)
		if err != nil {
			t.Fatal(err)
		}
		defer qemu.Close()
		defer m.conn.Close()
		m.replies = bufio.NewScanner(strings.NewReader(replies))
		var result struct{ Status string }
		if err := m.call(t.Context(), "query-migrate", nil, nil, &result); err != nil {
			return
		}
		// The first that is not an event must have been an answer.
		for line := range strings.Lines(replies) {
			var reply struct{ Return, Error json.RawMessage }
			if err := json.Unmarshal([]byte(line), &reply); err != nil {
				t.Fatalf("it read past %q", line)
			} else if reply.Return != nil {
				return
			}
		}
		t.Error("a command with no answer succeeded")
	})
}

func FuzzRebootEvents(f *testing.F) {
	f.Add("vm", "booted", `{"source": "vm"`)
	f.Add("virtio-device", "rebooting", "")
	f.Fuzz(func(t *testing.T, source, event, rest string) {
		first, err := json.Marshal(object{"source": source, "event": event})
		if err != nil || len(first) > 4096 {
			return
		}
		if got := awaitReboot(strings.NewReader(string(first))); got != (source == "vm" && event == "rebooting") {
			t.Errorf("%s is a reboot: %t", first, got)
		}
		if !awaitReboot(strings.NewReader(string(first) + `{"source": "vm", "event": "rebooting"}` + rest)) {
			t.Errorf("%s hides a reboot", first)
		}
	})
}

// FuzzSavedRanges shows that no state from a VMM maps anything but the guest's own memory.
func FuzzSavedRanges(f *testing.F) {
	f.Add(`{"guest_ram_mappings":[{"file_offset":9,"size":3},{"size":2}],"memory_ranges":{"data":[1]}}`, uint64(5))
	f.Add(`{"guest_ram_mappings":[{"size":18446744073709551615},{"size":6},null],"memory_ranges":{"data":null}}`, uint64(5))
	f.Fuzz(func(t *testing.T, inner string, size uint64) {
		const before, after = `{"snapshots":{"memory-manager":{"snapshot_data":{"state":`, `}}}}`
		quoted, _ := json.Marshal(inner)
		state, err := mapMemory([]byte(before+string(quoted)+after), size)
		if err != nil {
			return
		}
		// Maps, because a struct would match keys in any case, as the VMM does not.
		var fields map[string]json.RawMessage
		var ranges []map[string]json.RawMessage
		if json.Unmarshal(state[len(before):len(state)-len(after)], &inner) != nil || json.Unmarshal([]byte(inner), &fields) != nil ||
			json.Unmarshal(fields["guest_ram_mappings"], &ranges) != nil {
			t.Fatalf("the state became %s", state)
		}
		var end uint64
		for _, r := range ranges {
			var offset, length uint64
			if json.Unmarshal(r["file_offset"], &offset) != nil || json.Unmarshal(r["size"], &length) != nil || offset != end || length > size-end {
				t.Fatalf("after %d bytes of %d comes %s", end, size, r)
			}
			end += length
		}
		if end != size {
			t.Errorf("%d bytes of %d are mapped", end, size)
		}
	})
}
