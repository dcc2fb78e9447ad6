package policy

import (
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Template is a task that the operator has named, for others to start.
type Template struct {
	Name string
	// Namespaces are patterns for those that may use it, or nil for all.
	Namespaces []string
	// Warm is how many warm sandboxes to keep, in each namespace.
	Warm int
	// DefaultUser is whom commands and files are for if a caller names nobody. The task itself is then root.
	DefaultUser string
	Request     Request
}

// Serves reports whether a namespace may use the template.
func (t Template) Serves(namespace string) bool {
	return t.Namespaces == nil || matchAny(t.Namespaces, namespace)
}

type templateBlock struct {
	Name        string            `hcl:"name,label"`
	Namespaces  []string          `hcl:"namespaces,optional"`
	Warm        int               `hcl:"warm,optional"`
	User        string            `hcl:"user,optional"`
	DefaultUser string            `hcl:"default_user,optional"`
	Env         map[string]string `hcl:"env,optional"`
	CPUs        *float64          `hcl:"cpus,optional"`
	Memory      string            `hcl:"memory,optional"`
	Config      Spec              `hcl:"config,block"`
}

// MaxWarm bounds a template's pool of warm sandboxes.
const MaxWarm = 1000

var (
	templateSyntax = lazy.Regexp(`^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$`)
	warmLimit      = limit[int]{"warm", 0, 0, MaxWarm}
)

// LoadTemplates reads the template blocks of a file, or of a directory's *.hcl files.
func LoadTemplates(path string) (templates []Template, err error) {
	paths, err := Paths(path)
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		text, fileErr := ReadFile(path)
		if fileErr == nil {
			templates, fileErr = appendTemplates(templates, path, text)
		}
		err = errors.Join(err, fileErr)
	}
	if err == nil && templates == nil {
		return nil, fmt.Errorf("%s has no template block", path)
	}
	return templates, err
}

func appendTemplates(templates []Template, filename string, text []byte) ([]Template, error) {
	var file struct {
		Templates []templateBlock `hcl:"template,block"`
	}
	source, err := decode(filename, text, &file)
	if err != nil {
		return templates, err
	}
	problems := newRootLocation()
	for at, block := range each(problems.field("template"), file.Templates) {
		if slices.ContainsFunc(templates, func(t Template) bool { return t.Name == block.Name }) {
			at.reportf("there is already a template named %s", message.Quote(block.Name))
		}
		templates = append(templates, block.parse(at))
	}
	return templates, source.errors(problems)
}

func (b templateBlock) parse(at location) Template {
	if !templateSyntax.MatchString(b.Name) {
		at.reportf("%s is not a template's name: use up to 32 letters, digits, - and _", message.Quote(b.Name))
	}
	config := at.field("config")
	b.Config.check(config)
	if b.Config.Snapshot == "" && !plan.IsBuilt(b.Config.Image) {
		_, err := parseImage(b.Config.Image)
		config.field("image").report(err)
	}
	if b.Config.Ports != nil {
		config.field("ports").reportf("a template publishes no port: requests reach them through the server")
	}
	if b.DefaultUser != "" {
		at.field("default_user").report(plan.CheckText(b.DefaultUser))
		if b.User != "" {
			at.field("default_user").reportf("this lets callers ask for any user, and user confines them to one: leave one of them out")
		}
		b.User = "0"
	}
	setProcess(new(plan.Plan), at, Request{User: b.User, Env: b.Env})
	return Template{
		Name: b.Name, Namespaces: b.Namespaces, Warm: warmLimit.check(at, b.Warm), DefaultUser: b.DefaultUser,
		Request: Request{
			Spec: b.Config, User: b.User, Env: b.Env,
			CPUs: cpusLimit.optional(at, b.CPUs), Memory: memoryLimit.parse(at, b.Memory, plan.ParseSize),
		},
	}
}
