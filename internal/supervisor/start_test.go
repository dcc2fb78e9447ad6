package supervisor

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/policy"
)

func TestArgvFollowsDocker(t *testing.T) {
	full := image.Config{Entrypoint: []string{"entry"}, Cmd: []string{"cmd"}}
	for _, c := range []struct {
		image image.Config
		plan  policy.Plan
		want  string // empty for an error
	}{
		{full, policy.Plan{}, "entry cmd"},
		{full, policy.Plan{Command: []string{"mine"}}, "entry mine"},
		{full, policy.Plan{Entrypoint: []string{"other"}}, "other"},
		{full, policy.Plan{Entrypoint: []string{""}, Command: []string{"mine"}}, "mine"},
		{full, policy.Plan{Entrypoint: []string{}}, ""},
		{image.Config{}, policy.Plan{}, ""},
	} {
		var s supervisor
		s.Image.Config, s.Plan = c.image, c.plan
		argv, err := s.argv()
		if got := strings.Join(argv, " "); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("image %+v with %q %q: got %q, %v; want %q", c.image, c.plan.Entrypoint, c.plan.Command, got, err, c.want)
		}
	}
}
