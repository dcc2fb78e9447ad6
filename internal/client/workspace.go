package client

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/internal/files/apply"
	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxInline bounds the files of a verifier that is sent over the control stream.
const maxInline = 512 * plan.KiB

// Work returns the record's result, with its patch and commits. It fails unless the record is intact.
func (r *Record) Work(trust record.Trust) (_ record.Result, texts apply.Texts, _ error) {
	finding, err := r.Inspect(trust, func(record.Event) {})
	if err != nil {
		return record.Result{}, texts, err
	}
	if finding.Condition == record.Unverified {
		return record.Result{}, texts, fmt.Errorf("%w: %s", ErrUnverified, finding.Reason)
	}
	if finding.Condition != record.Intact {
		return record.Result{}, texts, errors.New(finding.String())
	}
	result := *finding.Result
	switch changes := result.Workspace; {
	case result.KeptDisk != "" && (changes == nil || changes.Patch == nil):
		return result, texts, fmt.Errorf("there is no patch, but the task's disk was kept: `paddock recover %s` makes a record that has one", printable.Word(result.KeptDisk))
	case changes == nil:
		return result, texts, errors.New("there is no patch, as the task had no workspace or did not reach its end")
	case changes.Patch == nil:
		return result, texts, errors.New("there is no patch: " + changes.Error)
	}
	w := result.Workspace
	for text, file := range map[*[]byte]*summary.File{&texts.Patch: w.Patch, &texts.Start: w.Start, &texts.Commits: w.History} {
		if file == nil {
			continue
		}
		if file.Size > history.MaxSize {
			return result, texts, fmt.Errorf("%s is larger than any that Paddock makes", file.Path)
		}
		var content bytes.Buffer
		if err := record.CopyFile(&content, r, *file); err != nil {
			return result, texts, err
		}
		*text = content.Bytes()
	}
	return result, texts, nil
}

// ReadVerifierFiles reads the files and directories that SOURCE[:DESTINATION] entries name,
// as the inline files of a verifier for [Sandbox.Verify].
func ReadVerifierFiles(entries []string) (map[string]string, error) {
	inline, room := map[string]string{}, int64(maxInline)
	for _, entry := range entries {
		file := policy.ParseVerifierFile(entry)
		err := filepath.WalkDir(file.Source, func(name string, _ fs.DirEntry, err error) error {
			if err != nil {
				return err
			}
			info, err := os.Stat(name) // which follows a link
			if err != nil || !info.Mode().IsRegular() {
				return err
			}
			room -= info.Size()
			if room < 0 {
				return fmt.Errorf("the files are over the limit of %s: start the sandbox with --verifier-file instead", maxInline)
			}
			content, err := os.ReadFile(name)
			if err != nil {
				return err
			}
			if !utf8.Valid(content) {
				return fmt.Errorf("%s is not text: start the sandbox with --verifier-file instead", name)
			}
			below, _ := filepath.Rel(file.Source, name) // it was found there
			inline[path.Join(file.Destination, below)] = string(content)
			return nil
		})
		if err != nil {
			return nil, fmt.Errorf("%s: %w", entry, err)
		}
	}
	return inline, nil
}
