package jobspec_test

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/paddock-sandbox/paddock/internal/app/admit/jobspec"
)

const (
	hclJob = `job "é" {
  task "t" {
    config {
      args = ["a",
        "b"]
    }
    template {
      data = <<-TEXT
        text
      TEXT
    }
  }
}`
	jsonJob = `{"ID": "é",
  "taskgroups": [{"Tasks": [{
    "Config": {
      "args": ["a",
        "b"]}}]}]}`
)

func TestOrdinaryVariationsOfAFileAreTheSameJob(t *testing.T) {
	for _, text := range []string{hclJob, jsonJob} {
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		must(t, err)
		variants := []string{text, "\ufeff" + text, strings.ReplaceAll(text, "\n", "\r\n"), strings.ReplaceAll(text, "\n", "\r"), utf16, text + "\n\n"}
		if text == jsonJob {
			variants = append(variants, `{"Job": `+text+"}", `{"job": `+text+"}")
		}
		want, err := jobspec.Parse("job", []byte(text), jobspec.Variables{})
		must(t, err)
		for _, variant := range variants {
			got, err := jobspec.Parse("job", []byte(variant), jobspec.Variables{})
			must(t, err)
			at := got.Locate(strings.Fields("TaskGroups 0 Tasks 0 Config args 1"))
			if !reflect.DeepEqual(got.Job, want.Job) || *got.Job.ID != "é" || at.Line != 5 || at.Column != 9 {
				t.Errorf("%q is another job, or has the argument at %+v", variant, at)
			}
		}
	}
}

// doubling defines locals of which each is twice the one before.
func doubling(format string) string {
	text := []byte("locals {\nl0 = \"x\"\n")
	for i := range 60 {
		text = fmt.Appendf(text, "l%d = "+format+"\n", i+1, fmt.Sprint("local.l", i))
	}
	return string(text) + "}\njob \"j\" {}"
}

func TestMistakesAreNamedWithTheirPlaces(t *testing.T) {
	in := func(body string) string { return "job \"j\" {\n" + body + "\n}" }
	for text, want := range map[string]string{
		"":                                  "job:1:1: there is no job block",
		in("") + "\n" + in(""):              "job:4:1: a file has only one job block",
		`job {}`:                            "has one label",
		in(`typ = "batch"`):                 `job:2:1: "typ" is not expected here. Did you mean "type"?` + "\n    2 | typ = \"batch\"",
		in(`priority = "high"`):             "job:2:12: priority: a number is required",
		in(`group = {}`):                    "group is a block",
		in(`type {}`):                       "type is not a block",
		in("update {}\nupdate {}"):          "job:3:1: only one update block",
		in(`update { stagger = "1d" }`):     "no unit above h",
		in("task \"t\" {\nlifecycle {}\n}"): "needs hook",
		in(`type = "batch`):                 "job:2:",
		in("type = <<X \nX"):                "even a space",
		in(`type = indent(1e12, "x")`):      "larger than the limit",
		in(`type = var.kind`):               `attribute named "kind"`,
		in(`type = bcrypt("x")`):            "nomad job run -output",
		in(`type = file("absent")`):         "no such file",
		in(`type = file("/dev/zero")`):      "larger than the limit",
		in(`dynamic "group" {}`):            "for_each",
		in("type = \"\xff\""):               "not UTF-8",
		in("type = \"\x1b[2J\" x"):          `\x1b[2J`,
		"variable \"v\" {}\n" + in(""):      "pass -var v=VALUE",
		"locals {\na = local.b\nb = local.a\n}\n" + in(""):                                                                  "depends on itself",
		"variable \"v\" {\ndefault = 1\nvalidation {\ncondition = var.v > 1\nerror_message = \"Too low.\"\n}\n}\n" + in(""): "job:4:13: Too low.",

		`{"ID": "j",` + "\n" + `"Priority": "x"}`: "job:2:",
		`{"ID": "j", "id": "k"}`:                  `job:1:13: the key "ID" is given twice`,
		`{"ID": "j",}`:                            "not JSON",
		`{"ID": "j"`:                              "job:1:11",
		`{"name-of": "something else"}`:           "not a Nomad job",
		`[]`:                                      "object is required",

		strings.Repeat(" ", jobspec.MaxSize+1):                                  "larger than the limit of 4MiB",
		in("type = " + strings.Repeat("(", 5000)):                               "nested deeper than the limit of 64",
		in("type = " + strings.Repeat("!", 20_000)):                             "more operators",
		in("type = 1e999999999"):                                                "too large",
		`{"x": ` + strings.Repeat("[", 5000):                                    "nested deeper than the limit of 64",
		in(`type = yamldecode("[&a x` + strings.Repeat(", *a", 25) + `]")`):     "more aliases",
		doubling("[%[2]s, %[2]s]"):                                              "more than the limit",
		doubling(`"${%[2]s}${%[2]s}"`):                                          "more than the limit",
		in("type = " + strings.Repeat("[for x in range(1000) : ", 4) + "x]]]]"): "more than the limit",
	} {
		if _, err := jobspec.Parse("job", []byte(text), jobspec.Variables{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q: got %.300v, want %q", text, err, want)
		}
	}
}

func TestAllMistakesComeTogether(t *testing.T) {
	_, err := jobspec.Parse("job", []byte("job \"j\" {\ngroup \"g\" { cont = 1 }\ntyp = 1\npriority = var.p\n}"), jobspec.Variables{})
	for _, want := range []string{"job:2:13", "job:3:1", "job:4:15"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestBadValuesOfVariablesAreRefused(t *testing.T) {
	job := []byte("variable \"count\" {\ntype = number\ndefault = 1\n}\njob \"j\" {}")
	for want, vars := range map[string]jobspec.Variables{
		`Did you mean "count"?`: {Assignments: []string{"cont=1"}},
		"NAME=VALUE":            {Assignments: []string{"count"}},
		"not of type number":    {Assignments: []string{"count=many"}},
		"no such file":          {Files: []string{"absent"}},
		"bad.vars:1:":           {Files: []string{write(t, "bad.vars", "count = ")}},
	} {
		if _, err := jobspec.Parse("job", job, vars); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", vars, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(hclJob)
	f.Add(jsonJob)
	f.Add(`variables { v = [1] }` + "\n" + `job "j" { meta { a = "%{for x in var.v}${x}${y}%{endfor}" } }`)
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "file") {
			return // keep to the input
		}
		if file, err := jobspec.Parse("job", []byte(text), jobspec.Variables{}); err == nil && file.Locate([]string{"TaskGroups", "0"}).Line < 1 {
			t.Error("a position has no line")
		}
	})
}
