package printable

import (
	"os/exec"
	"strings"
	"testing"
)

func TestAShellReadsBackItsArguments(t *testing.T) {
	args := []string{"", "plain.example.com:443", "a b", "$(echo x)", "`echo x`", "a;b", "it's", `\'; echo x #`, "*", "~", "!!", "{a,b}", "a\nb'c", "\x1b[2J7", "\u202e", "\xff", "é"}
	line := Shell(append([]string{"printf", `%s\0`}, args...))
	if String(line) != line {
		t.Errorf("%q has characters that cannot be seen", line)
	}
	got, err := exec.CommandContext(t.Context(), "bash", "-c", line).Output()
	if want := strings.Join(args, "\x00") + "\x00"; err != nil || string(got) != want {
		t.Errorf("%s printed %q, want %q: %v", line, got, want, err)
	}
}
