package dockerfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"
)

// Build has no client here, so each of these is refused before any sandbox is asked for.
func TestWhatCannotBeBuiltIsRefusedByLine(t *testing.T) {
	for text, want := range map[string]string{
		"FROM a\n\nADD https://x.test/f /":                                 ":3: ADD https://x.test/f /: a URL",
		"FROM a\nADD git@x.test:r.git /":                                   ":2: ADD git@x.test:r.git /: a URL",
		"FROM a\nRUN --mount=type=secret,id=k true":                        ":2: RUN --mount=type=secret,id=k true: --mount=type=secret",
		"FROM a\nRUN --mount=source=*.c,target=/src true":                  "takes no wildcard",
		"FROM a\nRUN --network=host true":                                  "--network=host",
		"FROM a\nRUN --security=insecure true":                             "--security",
		"FROM a\nRUN --device=gpu true":                                    "--device",
		"FROM a\nCOPY --nonsense a b":                                      ":2: COPY --nonsense a b: unknown flag",
		"FROM a\nFETCH x":                                                  ":2: FETCH x: unknown instruction",
		"FROM a\nRUN <<EOF\ntrue":                                          ":2: unterminated heredoc",
		"# syntax=evil/frontend\nFROM a":                                   `:1: syntax: the frontend "evil/frontend"`,
		"RUN true\nFROM a":                                                 ":1: RUN true: only ARG",
		"FROM a AS x\nFROM b AS X":                                         ":2: FROM b AS X: there is already a stage",
		"ARG A=1":                                                          "has no FROM",
		"FROM a\n" + strings.Repeat("USER a\n", 1000):                      "limit of 1000 instructions",
		"FROM a\n#" + strings.Repeat("\n", 1<<20):                          "larger than the limit of 1MiB",
		"ARG A=x\n" + strings.Repeat("ARG A=$A$A\n", 40) + "FROM a":        "ARG A=$A$A: the variables in a word are longer",
		"ARG A=x\n" + strings.Repeat("ARG A=${A//?/$A}$A\n", 9) + "FROM a": "the variables in a word are longer",
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Build(t.Context(), nil, Options{Name: "a", Dir: dir}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", text, err, want)
		}
	}
}

func TestHowAnEditorSavedItDoesNotMatter(t *testing.T) {
	const plain = "# escape=`\nFROM a\nRUN --mount=type=cache,target=/c one `\n two\n"
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(plain)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{plain, "\ufeff" + plain, strings.ReplaceAll(plain, "\n", "\r\n"), string(wide)} {
		f, err := parse("Dockerfile", []byte(text))
		if err != nil || f.stages[0].body[0].text != "RUN --mount=type=cache,target=/c one two" {
			t.Errorf("%q: got %+v, %v", text, f, err)
		}
	}
}
