package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// isSkimmedOver reports whether a line is about a process, a system call or a sample of usage.
// No text before the type can imitate it, since only a number and a time are there.
func isSkimmedOver(line []byte) bool {
	_, rest, _ := bytes.Cut(line, []byte(`"type":"`))
	name, _, _ := bytes.Cut(rest, []byte(`"`))
	switch Type(name) {
	case TypeExec, TypeExit, TypeFile, TypeSocket, TypeSyscall, TypeCounts, TypeUsage:
		return true
	}
	return false
}

// Skim visits the events of a sandbox's network and life, in the whole lines that a log has from
// an offset on. It returns the offset to go on from. It is many times faster than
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
		if !isSkimmedOver(line) {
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
