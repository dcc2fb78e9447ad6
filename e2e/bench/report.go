package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const reportEvents = 1_000_000

// A shape is a kind of record, whose events are made from their numbers.
type shape struct {
	name  string
	event func(i int) record.Event
}

var shapes = []shape{
	{"a build", buildEvent},
	{"two new paths in each", func(i int) record.Event {
		return record.Event{Type: record.TypeFile, PID: uint32(i), Op: record.OpRename, Path: fmt.Sprintf("/%d/a", i), Target: fmt.Sprintf("/%d/b", i), Result: record.OK}
	}},
	{"every name new, some long", hostileEvent},
}

func buildEvent(i int) record.Event {
	pid, unit := uint32(i/4+2), fmt.Sprint("/work/unit-", i/4)
	switch i % 4 {
	case 0:
		return record.Event{Type: record.TypeExec, PID: pid, PPID: 1, Path: "/usr/bin/cc", Argv: []string{"cc", "-O2", "-c", unit + ".c"}}
	case 1:
		return record.Event{Type: record.TypeFile, PID: pid, PPID: 1, Op: record.OpCreate, Path: unit + ".o", Result: record.OK}
	case 2:
		return record.Event{Type: record.TypeHTTP, Method: "PUT", Host: originName, Port: 443, Path: unit, Status: 200}
	}
	return record.Event{Type: record.TypeExit, PID: pid, PPID: 1, ExitCode: new(0)}
}

// hostileEvent fills every list. Its processes never end, and each is the child of the one before.
func hostileEvent(i int) record.Event {
	pid, name := uint32(i/4+2), fmt.Sprint("n", i)
	if i%10_007 < 4 {
		name += strings.Repeat("<", 32<<10)
	}
	switch i % 4 {
	case 0:
		return record.Event{Type: record.TypeExec, PID: pid, PPID: pid - 1, Path: "/" + name, Argv: []string{name}}
	case 1:
		return record.Event{Type: record.TypeFile, PID: pid, Op: record.OpRename, Path: "/" + name, Target: "/tmp/" + name, Result: record.OK}
	case 2:
		return record.Event{Type: record.TypeNet, Host: name + ".test", Port: 443, Verdict: record.Deny}
	}
	return record.Event{
		Type: record.TypeHTTP, Host: name + ".test", Port: 443, Status: 200, Credential: "model",
		ModelUse: summary.ModelUsage{Model: name, InputTokens: 1}, Package: summary.Package{Ecosystem: "npm", Name: name},
	}
}

// report measures the commands that read a whole record. Each must find it intact.
func (b *bench) report(ctx context.Context) error {
	dir, page := b.path("record"), b.path("report.html")
	for _, s := range shapes {
		if err := b.writeRecord(dir, s); err != nil {
			return fmt.Errorf("write a record: %w", err)
		}
		fmt.Printf("%d events: %s\n", reportEvents, s.name)
		for _, reader := range []struct {
			name string
			args []string
		}{
			{"report", []string{"report", "--state-dir", b.host.StateDir, "-o", page, dir}},
			{"audit verify", []string{"audit", "verify", "--state-dir", b.host.StateDir, dir}},
			{"audit show", []string{"audit", "show", dir}},
		} {
			if err := b.measureReader(ctx, reader.name, reader.args); err != nil {
				return fmt.Errorf("%s: %w", reader.name, err)
			}
		}
		info, err := os.Stat(page)
		if err != nil {
			return err
		}
		size := float64(info.Size()) / (1 << 20)
		fmt.Printf("  %-14s %6.1f MiB%s\n", "the page", size, target{most: 10}.judge(size, " MiB"))
	}
	return nil
}

// measureReader prints a command's peak memory and CPU time.
func (b *bench) measureReader(ctx context.Context, name string, args []string) error {
	var memory, cpu series
	for range cmp.Or(b.rounds, 1) {
		var stderr strings.Builder
		cmd := command(ctx, append([]string{b.paddock}, args...)...)
		cmd.Stderr = &stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%w: %s", err, strings.TrimSpace(stderr.String()))
		}
		state := cmd.ProcessState
		memory.samples = append(memory.samples, float64(state.SysUsage().(*syscall.Rusage).Maxrss)/1024)
		cpu.samples = append(cpu.samples, (state.UserTime() + state.SystemTime()).Seconds())
	}
	fmt.Printf("  %-14s %6.1f MiB and %.1f s of CPU%s\n", name, memory.median(), cpu.median(), target{most: 150}.judge(memory.median(), " MiB"))
	return nil
}

// writeRecord makes the chain itself, since a sandbox's log would only count most of a flood.
func (b *bench) writeRecord(dir string, s shape) error {
	key, err := b.host.Key()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(dir, record.AuditFile))
	if err != nil {
		return err
	}
	defer file.Close()
	log, began := bufio.NewWriter(file), time.Now().UTC()
	result := record.Result{Version: record.Version, Outcome: record.Exited}
	for i := range reportEvents {
		e := s.event(i)
		if i == reportEvents-1 {
			e = record.Event{Type: record.TypeEnd, Outcome: result.Outcome}
		}
		e.Seq, e.Time, e.Source, e.Prev = uint64(i+1), began.Add(time.Duration(i)*time.Millisecond), record.Host, result.AuditHead
		line, err := json.Marshal(e)
		if err != nil {
			return err
		}
		sum := sha256.Sum256(line)
		result.AuditHead = hex.EncodeToString(sum[:])
		if _, err := log.Write(append(line, '\n')); err != nil {
			return err
		}
	}
	return errors.Join(log.Flush(), record.Seal(dir, result, key))
}
