package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// Skim visits the events that the host saw, but for samples of usage, in the whole lines that a
// log has from an offset on. It returns the offset to go on from. It is many times faster than
// [Cursor.Advance], because it decodes no other line and checks no hash.
func Skim(files Files, offset int64, visit func(Event)) (next int64, err error) {
	log, err := files.Open(AuditFile, offset)
	if err != nil {
		return offset, err
	}
	defer log.Close()
	for line, err := range lines(log) {
		if errors.Is(err, errCutOff) {
			break
		} else if err != nil {
			return offset, fmt.Errorf("read %s: %w", AuditFile, err)
		}
		// The type and source come first, and no text can imitate them, since its quotes are escaped.
		head := line[:min(len(line), 128)]
		if !bytes.Contains(head, []byte(`"source":"guest"`)) && !bytes.Contains(head, []byte(`"type":"usage"`)) {
			var e Event
			if err := json.Unmarshal(line, &e); err != nil {
				return offset, flawf("%s has a line that is not an event, at byte %d", AuditFile, offset)
			}
			visit(e)
		}
		offset += int64(len(line))
	}
	return offset, nil
}
