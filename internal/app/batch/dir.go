package batch

import (
	"bufio"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// What a batch's directory holds.
const (
	ResultsFile  = "results.jsonl"
	manifestFile = "batch.json"
	trialsDir    = "trials"
	// runningDir has the records of attempts in progress.
	runningDir = ".running"
	ignoreFile = ".paddockignore"
)

// A Manifest says which batch a directory is of.
type Manifest struct {
	Version   int       `json:"version"`
	ID        string    `json:"id"`
	CreatedAt time.Time `json:"created_at"`
	// Settings is a digest of what all trials share, which cannot change once one has a result.
	Settings string `json:"settings_digest"`
	// Trials is how many the latest run had in all.
	Trials int `json:"trials"`
}

// ReadManifest returns fs.ErrNotExist if dir is not a batch's.
func ReadManifest(dir string) (m Manifest, err error) {
	path := filepath.Join(dir, manifestFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return m, err
	}
	if err := versioned.Decode(data, version, &m); err != nil {
		return m, fmt.Errorf("read %s: %w", path, err)
	}
	return m, nil
}

// A Dir is a batch's directory, which one process has at a time.
//
// A trial is done when its line is whole in results.jsonl, and nothing else says
// so. Its record is put in place first. So the process can die at any moment, and
// the next one runs exactly the trials that have no line.
type Dir struct {
	Manifest
	path    string
	lock    *os.File
	results *os.File
}

// OpenDir makes a batch's directory, or takes up one whose results come from the same
// settings. Those are any plain data, and are not stored.
func OpenDir(path string, settings any, trials int) (_ *Dir, err error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	d := &Dir{path: path}
	if d.lock, err = os.Open(path); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = d.lock.Close()
		}
	}()
	if err := unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, fmt.Errorf("another `paddock batch` is writing to %s", path)
	} else if err != nil {
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}

	info, statErr := os.Stat(d.join(ResultsFile))
	hasResults, digest := statErr == nil && info.Size() > 0, settingsDigest(settings)
	switch d.Manifest, err = ReadManifest(path); {
	case errors.Is(err, fs.ErrNotExist):
		for _, name := range []string{ResultsFile, trialsDir, runningDir} {
			if _, err := os.Lstat(d.join(name)); err == nil {
				return nil, fmt.Errorf("%s is in the way, and is not a batch's: choose another --out", d.join(name))
			}
		}
		d.Manifest = Manifest{Version: version, ID: strings.ToLower(rand.Text()[:10]), CreatedAt: time.Now().UTC()}
	case err != nil:
		return nil, err
	case hasResults && d.Settings != digest:
		return nil, fmt.Errorf("%s has results from another image, command, seed or other setting: repeat the earlier flags, or choose another --out", path)
	}
	d.Settings, d.Trials = digest, trials
	if err := atomicfile.WriteJSON(d.join(manifestFile), d.Manifest); err != nil {
		return nil, err
	}
	if err := d.hide(); err != nil {
		return nil, err
	}
	if err := d.openResults(); err != nil {
		return nil, err
	}
	return d, nil
}

// hide keeps the results out of any workspace that the directory is in, where each trial
// would see those before it.
func (d *Dir) hide() error {
	const rules = "\n# What `paddock batch` writes here\n/" + manifestFile + "\n/" + ResultsFile + "\n/" + trialsDir + "/\n/" + runningDir + "/\n/report.html\n"
	file, err := os.OpenFile(d.join(ignoreFile), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	present, err := io.ReadAll(file)
	if err == nil && !strings.Contains(string(present), rules) {
		_, err = file.WriteString(rules)
	}
	return errors.Join(err, file.Close())
}

// settingsDigest leaves out what is not set, so that a release with more settings
// can take up a batch.
func settingsDigest(settings any) string {
	var loose any
	_ = json.Unmarshal(encode(settings), &loose) // it is our own
	return keyOf(encode(pruned(loose))).String()
}

func pruned(value any) any {
	switch value := value.(type) {
	case object:
		for name := range value {
			if value[name] = pruned(value[name]); value[name] == nil {
				delete(value, name)
			}
		}
		if len(value) == 0 {
			return nil
		}
	case string, float64, bool:
		if value == "" || value == 0.0 || value == false {
			return nil
		}
	}
	return value
}

func (d *Dir) join(elem ...string) string { return filepath.Join(d.path, filepath.Join(elem...)) }

func (d *Dir) openResults() (err error) {
	d.results, err = os.OpenFile(d.join(ResultsFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	return err
}

// resume visits the results so far, and clears away what an earlier run left unfinished.
func (d *Dir) resume(visit func(Result) error) error {
	size, err := ReadResults(d.path, visit)
	if err != nil {
		return err
	}
	_ = os.RemoveAll(d.join(runningDir)) // a sandbox that is ending may still write there; Close tries again
	return errors.Join(d.results.Truncate(size), os.MkdirAll(d.join(runningDir), 0o700))
}

// DropErrors removes the results of the trials that could not be run, so that they are run again.
func (d *Dir) DropErrors() error {
	err := atomicfile.Write(d.join(ResultsFile), 0o600, func(w io.Writer) error {
		kept := bufio.NewWriter(w)
		_, err := ReadResults(d.path, func(r Result) (err error) {
			if r.Status != Errored {
				_, err = kept.Write(encode(r))
			}
			return err
		})
		return errors.Join(err, kept.Flush())
	})
	if err != nil {
		return err
	}
	return errors.Join(d.results.Close(), d.openResults())
}

// stage returns a new directory for the record of an attempt.
func (d *Dir) stage() (string, error) { return os.MkdirTemp(d.join(runningDir), "") }

// keep moves a staged record to its place among a task's, and returns that.
func (d *Dir) keep(staged, id, name string) (string, error) {
	place := filepath.Join(trialsDir, dirName(id), name)
	// What is there belongs to no result.
	if err := errors.Join(os.RemoveAll(d.join(place)), os.MkdirAll(filepath.Dir(d.join(place)), 0o700)); err != nil {
		return "", err
	}
	return place, os.Rename(staged, d.join(place))
}

var notInName = regexp.MustCompile(`^[.-]|[^a-zA-Z0-9._-]`)

// dirName returns a task's ID if that will do as a file's name, and otherwise
// something like it that is no other task's.
func dirName(id string) string {
	name := notInName.ReplaceAllString(id, "_")
	if name == id {
		return id
	}
	return name + "~" + keyOf([]byte(id)).String()[:12]
}

// add makes a trial done. Calls must not overlap, nor follow one that failed.
func (d *Dir) add(r Result) error {
	_, err := d.results.Write(encode(r))
	return err
}

// Close gives up the directory.
func (d *Dir) Close() error {
	return errors.Join(d.results.Sync(), d.results.Close(), os.RemoveAll(d.join(runningDir)), d.lock.Close())
}
