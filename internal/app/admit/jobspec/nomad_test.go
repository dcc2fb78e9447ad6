package jobspec_test

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// sameAsNomad compares our reading of a job file with the nomad command's.
func sameAsNomad(t *testing.T, path string, vars jobspec.Variables) {
	t.Helper()
	testenv.NeedProgram(t, "nomad")
	args := []string{"job", "run", "-output"}
	for _, file := range vars.Files {
		args = append(args, "-var-file", file)
	}
	for _, assignment := range vars.Assignments {
		args = append(args, "-var", assignment)
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "nomad", append(args, filepath.Base(path))...)
	cmd.Dir, cmd.Stderr = filepath.Dir(path), &stderr
	cmd.Env = append([]string{"NOMAD_ADDR=unix://" + filepath.Join(t.TempDir(), "absent")}, vars.Environ...)
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("nomad: %v\n%s", err, &stderr)
	}
	want, err := jobspec.Parse("output.json", output, jobspec.Variables{})
	must(t, err)
	got, err := jobspec.Load(path, vars)
	must(t, err)
	if diff := cmp.Diff(asJSON(t, want.Job), asJSON(t, got.Job)); diff != "" {
		t.Errorf("-nomad +ours:\n%s", diff)
	}
}

// asJSON makes an empty list equal to none, which Nomad's API does not tell apart.
func asJSON(t *testing.T, job *api.Job) (plain any) {
	t.Helper()
	data, err := json.Marshal(job)
	must(t, err)
	must(t, json.Unmarshal(bytes.ReplaceAll(data, []byte(`"Identities":[]`), []byte(`"Identities":null`)), &plain))
	return plain
}

func TestExamplesAreReadAsNomadReadsThem(t *testing.T) {
	paths := []string{"testdata/language.nomad.hcl"}
	must(t, filepath.WalkDir("../../../../jobs", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".nomad.hcl") {
			paths = append(paths, path)
		}
		return err
	}))
	if len(paths) < 3 {
		t.Fatalf("found only %v", paths)
	}
	vars := jobspec.Variables{Environ: []string{"NOMAD_VAR_image=python"}} // not every example has a default
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) { sameAsNomad(t, path, vars) })
	}
}

func TestVariablesAreSetAsNomadSetsThem(t *testing.T) {
	job := write(t, "job.hcl", `
		variable "a" { default = "default" }
		variable "b" { default = "default" }
		variable "c" { default = "default" }
		variable "d" { default = "default" }
		variable "n" { type = number }
		variable "hosts" { type = list(string) }
		variable "untyped" {}
		job "j" {
		  priority    = var.n
		  datacenters = concat([var.a, var.b, var.c, var.d, var.untyped], var.hosts)
		}`)
	sameAsNomad(t, job, jobspec.Variables{
		Environ:     []string{"NOMAD_VAR_a=env", "NOMAD_VAR_b=env", "NOMAD_VAR_other=1"},
		Files:       []string{write(t, "a.vars", "b = \"file\"\nc = \"file\""), write(t, "b.json", `{"d": "json"}`)},
		Assignments: []string{"c=flag=1", "n=70", `hosts=["x", "y"]`, "untyped=two words"},
	})
}

func write(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
