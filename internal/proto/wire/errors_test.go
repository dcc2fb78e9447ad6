package wire

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"testing"
)

// across returns what a caller gets when a handler fails with err.
func across(t *testing.T, err error) error {
	const fail Op[None, None] = "fail"
	mux := Mux{}
	fail.Handle(mux, func(context.Context, None) (None, error) { return None{}, err })
	near, far := net.Pipe()
	go mux.Serve(t.Context(), far)
	_, got := fail.Call(t.Context(), NewClient(near), None{})
	return got
}

func TestErrorsKeepTheirCodesOverTwoHops(t *testing.T) {
	for _, c := range []struct {
		sent error
		want RemoteError
	}{
		{errors.New("plain"), RemoteError{"", "plain"}},
		{fmt.Errorf("open: %w", NotFound.Errorf("no %s", "file")), RemoteError{NotFound, "open: no file"}},
		{Invalid.Wrap(Limit.Errorf("both")), RemoteError{Invalid, "both"}},
		{errors.New("[denied] by its text alone"), RemoteError{"", "[denied] by its text alone"}},
		{errors.New("[] empty"), RemoteError{"", "[] empty"}},
		{Exists.Errorf("[ended] twice"), RemoteError{Exists, "[ended] twice"}},
		{Ended.Errorf("\x1b[2J\n\xff"), RemoteError{Ended, `\x1b[2J\n\xff`}},
	} {
		got := across(t, across(t, c.sent))
		if !errors.Is(got, c.want) || CodeOf(got) != c.want.Code {
			t.Errorf("%q arrived as %#v, want %#v", c.sent, got, c.want)
		}
	}
}

// Guests in saved memory send these, and do not escape a leading bracket.
func TestDecodeError(t *testing.T) {
	for text, want := range map[string]RemoteError{
		"[not_listened] port 80": {NotListening, "port 80"},
		"[user] nobody":          {UnknownUser, "nobody"},
		"[x] no code":            {"", "[x] no code"},
		"a [limit] inside":       {"", "a [limit] inside"},
	} {
		if got := DecodeError(text); got != want {
			t.Errorf("%q is read as %#v", text, got)
		}
	}
}

func TestACodeHidesNoCause(t *testing.T) {
	if err := NotFound.Errorf("open: %w", fs.ErrNotExist); !errors.Is(err, NotFound) || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%#v has lost its code or its cause", err)
	}
}
