package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// Notices delivers the lines that a task's owner should see, such as the first
// denial of each host, and returns after the last. A later call, from any process,
// goes on where this one stopped.
func (s *Sandbox) Notices(ctx context.Context, deliver func(string)) error {
	bookmark := s.dir.NoticesPath() + ".read"
	saved, _ := os.ReadFile(bookmark)
	offset, _ := strconv.Atoi(string(saved))

	for {
		_, awaitErr := call(ctx, s, control.AwaitNotice, int64(offset))
		notices, err := os.ReadFile(s.dir.NoticesPath())
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for line := range strings.Lines(string(notices[min(offset, len(notices)):])) {
			if notice, whole := strings.CutSuffix(line, "\n"); whole {
				deliver(notice)
				offset += len(line)
				_ = os.WriteFile(bookmark, []byte(strconv.Itoa(offset)), 0o600) // at worst a notice is repeated
			}
		}
		if errors.Is(awaitErr, ErrEnded) {
			return nil
		} else if awaitErr != nil {
			return awaitErr
		}
	}
}
