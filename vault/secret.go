package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/sys/bom"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	redacted = "[redacted]"
	// maxSize bounds a secret and a workload identity.
	maxSize = 64 * plan.KiB
)

// A Secret is a value that shows as [redacted] under fmt, JSON and slog.
type Secret struct {
	// A pointer, because fmt calls no methods on another struct's unexported
	// field, and would print a string found there.
	value *string
}

// Reveal returns the secret itself.
func (s Secret) Reveal() string { return orEmpty(s.value) }

// Format implements [fmt.Formatter].
func (Secret) Format(f fmt.State, _ rune) { fmt.Fprint(f, redacted) }

// MarshalText implements [encoding.TextMarshaler].
func (Secret) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// LogValue implements [slog.LogValuer].
func (Secret) LogValue() slog.Value { return slog.StringValue(redacted) }

func orEmpty(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}

// newSecret drops the final newline that editors and echo add. The origin names the value in errors.
func newSecret(origin, value string) (Secret, error) {
	value = strings.TrimSpace(value)
	switch {
	case value == "":
		return Secret{}, fmt.Errorf("%s is empty", origin)
	case plan.Size(len(value)) > maxSize:
		return Secret{}, fmt.Errorf("%s is larger than the limit of %s", origin, maxSize)
	}
	return Secret{&value}, nil
}

// oneLine returns a source that refuses what a header or a login cannot carry.
func oneLine(read func(context.Context) (Secret, error)) func(context.Context) (Secret, error) {
	return func(ctx context.Context) (Secret, error) {
		secret, err := read(ctx)
		if strings.ContainsFunc(secret.Reveal(), unicode.IsControl) {
			return Secret{}, errors.New("its value has a line break or other control character, which a header or a login cannot carry: store one line of UTF-8")
		}
		return secret, err
	}
}

// userAndPassword returns a source that refuses what is not a database's login.
func userAndPassword(read func(context.Context) (Secret, error)) func(context.Context) (Secret, error) {
	return func(ctx context.Context) (Secret, error) {
		secret, err := read(ctx)
		user, password, _ := strings.Cut(secret.Reveal(), ":")
		isURL := (user == "postgres" || user == "postgresql") && strings.HasPrefix(password, "//")
		if err == nil && (user == "" || password == "" || isURL) {
			return Secret{}, errors.New("its value is not USER:PASSWORD: store just that, or name the two fields with fields in the vault block")
		}
		return secret, err
	}
}

// secretFromFields makes a secret of some fields of what Vault returned. A third field may be
// missing, as AWS's session token is for a long-lived key.
func secretFromFields(data map[string]any, fields []string) (Secret, error) {
	if len(fields) == 0 {
		fields = slices.Collect(maps.Keys(data))
		if len(fields) != 1 {
			return Secret{}, fmt.Errorf("it has %d fields: name one with field in the vault block", len(fields))
		}
	}
	var parts []string
	for i, name := range fields {
		if name == "session_token" && (data[name] == nil || data[name] == "") && data["security_token"] != nil {
			name = "security_token" // as the AWS engine of OpenBao, and of Vault before 1.16, calls it
		}
		var text string
		switch value := data[name].(type) {
		case string:
			text = value
		case json.Number:
			text = value.String()
		case nil:
			if i < 2 {
				return Secret{}, fmt.Errorf("it has no field %q", name)
			}
		default:
			return Secret{}, fmt.Errorf("its field %q is not text", name)
		}
		if text == "" && i >= 2 {
			continue
		}
		part, err := newSecret(fmt.Sprintf("its field %q", name), text)
		if err != nil {
			return Secret{}, err
		}
		if i < len(fields)-1 && strings.Contains(text, ":") {
			return Secret{}, fmt.Errorf("its field %q has a colon, so it cannot come before another: for a user's name, set the engine's username_template", name)
		}
		parts = append(parts, part.Reveal())
	}
	return newSecret("it", strings.Join(parts, ":"))
}

func fromEnv(name string) (Secret, error) {
	value, ok := os.LookupEnv(name)
	if !ok {
		return Secret{}, fmt.Errorf("the variable %s is not set where Paddock runs (sudo drops variables unless given --preserve-env=%[1]s)", name)
	}
	return newSecret("the variable "+name, value)
}

func fromFile(path string) (Secret, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return Secret{}, err
	}
	defer f.Close()
	data, err := readRegular(f)
	if err != nil {
		return Secret{}, fmt.Errorf("read %s: %w", path, err)
	}
	return newSecret(path, string(bom.Trim(data)))
}

// readRegular reads a small regular file. Open it with O_NONBLOCK, or a FIFO
// hangs before it can be refused.
func readRegular(f *os.File) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	data, err := io.ReadAll(io.LimitReader(f, int64(maxSize)+1))
	if plan.Size(len(data)) > maxSize {
		return nil, fmt.Errorf("it is larger than the limit of %s", maxSize)
	}
	return data, err
}
