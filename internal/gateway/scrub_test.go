package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func secretsOf(secrets ...string) *secretSet {
	set := new(secretSet)
	for _, secret := range secrets {
		set.add(secret)
	}
	return set
}

func TestScrubbingIgnoresHowAStreamIsCut(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	text := func(alphabet string, n int) string {
		b := make([]byte, n)
		for i := range b {
			b[i] = alphabet[random.IntN(len(alphabet))]
		}
		return string(b)
	}
	for range 5000 {
		// A unique last letter keeps occurrences from overlapping, so that there
		// is just one right answer.
		secret, stream := text("ab", random.IntN(4))+"c", text("aabbc\n", random.IntN(60))
		want := strings.ReplaceAll(stream, secret, strings.Repeat("*", len(secret)))
		for _, holdBack := range []func(scrubber, []byte) int{scrubber.secretPrefixLen, scrubber.lineTailLen} {
			var pieces []io.Reader
			for piece := range slices.Chunk([]byte(stream), 1+random.IntN(8)) {
				pieces = append(pieces, bytes.NewReader(piece))
			}
			got, err := io.ReadAll(&scrubbedBody{source: io.MultiReader(pieces...), window: window{secrets: secretsOf(secret)}, holdBack: holdBack})
			if string(got) != want || err != nil {
				t.Fatalf("%q without %q: got %q, %v", stream, secret, got, err)
			}
		}
	}
}

func TestOneSecretInsideAnother(t *testing.T) {
	data := []byte("<key-longer>")
	if secretsOf("key", "key-longer").scrubber().mask(data); string(data) != "<**********>" {
		t.Errorf("got %s", data)
	}
}

func TestOldestSecretIsForgotten(t *testing.T) {
	set := secretsOf("oldest", "in use")
	for i := range maxSecrets {
		set.add(fmt.Sprint("secret ", i))
		set.add("in use")
	}
	data := []byte("oldest, in use")
	if set.scrubber().mask(data); string(data) != "oldest, ******" || len(set.scrubber()) != maxSecrets {
		t.Errorf("got %q with %d secrets", data, len(set.scrubber()))
	}
}

func TestStoredGuessesLearnNothing(t *testing.T) {
	s := secretsOf("secret").scrubber()
	if right, wrong := s.lineTailLen([]byte("guess: sec")), s.lineTailLen([]byte("guess: sea")); right != wrong {
		t.Errorf("held back %d bytes after a right guess and %d after a wrong one", right, wrong)
	}
}

type upgraded struct {
	io.Reader
	io.WriteCloser
}

func scrubFrames(frames string) (string, error) {
	out, err := io.ReadAll(scrubWebSocket(upgraded{Reader: strings.NewReader(frames)}, secretsOf("key")))
	return string(out), err
}

func TestWebSocketFrames(t *testing.T) {
	for frames, want := range map[string]string{
		"\x81\x05a key":                    "\x81\x05a ***",
		"\x88\x05\x03\xe8key":              "\x88\x05\x03\xe8***",
		"\x01\x03a k\x89\x03key\x80\x02ey": "\x01\x01a\x89\x03***\x80\x04 ***",
	} {
		if got, err := scrubFrames(frames); got != want || err != nil {
			t.Errorf("%q: got %q, %v; want %q", frames, got, err, want)
		}
	}
	for _, frames := range []string{"\xc1\x03key", "\x81\x83\x00\x00\x00\x00key", "\x89\x7e\x00\x03key"} {
		if got, err := scrubFrames(frames); got != "" || !errors.Is(err, errWebSocketFrame) {
			t.Errorf("%q: got %q, %v", frames, got, err)
		}
	}
}
