package egress

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/vault"
)

func TestATasksNameIsOneWordOfTheCommandToApprove(t *testing.T) {
	var line string
	var r reporter
	r.config.Notify = func(text string) { line = text }
	r.config.Vault.Identity = &vault.Identity{Task: "a;b $(c)", AllocID: "5f1c09ab"}
	r.reportApproval(record.Event{})
	if !strings.HasSuffix(line, "paddock approve --nomad --task 'a;b $(c)' 5f1c09ab") {
		t.Errorf("the event is %q", line)
	}
}
