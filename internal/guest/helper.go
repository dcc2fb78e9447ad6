package guest

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// A helper is this program started again as a keeper or a launcher. It reads its
// orders from descriptor 3, and answers with a failure or by closing that.
type helper struct {
	*os.Process
	line *os.File
}

// A failure is why a helper could not carry out its orders.
type failure struct {
	Message  string
	ExitCode int // as a shell would report it, or zero if it is not the command's fault
}

func (f *failure) Error() string { return f.Message }

// startHelper starts a helper from the calling thread. Files are its standard
// three, and then its descriptors from 4 on.
func startHelper(role string, files []*os.File, attr *syscall.SysProcAttr) (*helper, error) {
	ours, theirs, err := unixsock.Pair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()

	process, err := os.StartProcess("/proc/self/exe", []string{"paddock-guest", role}, &os.ProcAttr{
		Env:   []string{"GOMAXPROCS=1"},
		Files: slices.Insert(slices.Clone(files), 3, theirs),
		Sys:   attr,
	})
	if err != nil {
		_ = ours.Close()
		return nil, err
	}
	return &helper{process, ours}, nil
}

// order waits until the helper has carried out its orders, or failed and died.
func (h *helper) order(orders any) error {
	defer h.line.Close()
	text, err := json.Marshal(orders)
	if err == nil {
		_, err = h.line.Write(text)
	}
	if err == nil {
		answer := new(failure)
		if err = json.NewDecoder(h.line).Decode(answer); errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = answer
		}
	}
	_ = h.Kill()
	_, _ = h.Wait()
	return err
}

// obey is the helper's side of order. It reports whether do succeeded.
func obey[Orders any](do func(Orders) error) bool {
	line := inherited(1)[0]
	defer line.Close()

	var orders Orders
	err := json.NewDecoder(line).Decode(&orders)
	if err == nil {
		err = do(orders)
	}
	if err != nil {
		answer, ok := errors.AsType[*failure](err)
		if !ok {
			answer = &failure{Message: err.Error()}
		}
		_ = json.NewEncoder(line).Encode(answer)
	}
	return err == nil
}
