package supervisor

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestArgvFollowsDocker(t *testing.T) {
	full := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}}
	for _, c := range []struct {
		image image.Config
		plan  plan.Plan
		want  string // empty for an error
	}{
		{full, plan.Plan{}, "entry cmd"},
		{full, plan.Plan{Command: []string{"mine"}}, "entry mine"},
		{full, plan.Plan{Entrypoint: []string{"other"}}, "other"},
		{full, plan.Plan{Entrypoint: []string{""}, Command: []string{"mine"}}, "mine"},
		{full, plan.Plan{Entrypoint: []string{}}, ""},
		{image.Config{}, plan.Plan{}, ""},
	} {
		argv, err := commandLine(c.plan, c.image)
		if got := strings.Join(argv, " "); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("image %+v with %q %q: got %q, %v; want %q", c.image, c.plan.Entrypoint, c.plan.Command, got, err, c.want)
		}
	}
}
