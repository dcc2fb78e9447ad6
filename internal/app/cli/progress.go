package cli

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// pullProgress shows a pull on standard error: as a line that changes on a
// terminal, and otherwise as a line now and then, if the pull is slow.
type pullProgress struct {
	onScreen bool
	lastLine time.Duration
}

func (p *pullProgress) show(progress image.Progress) {
	const lineEvery = 5 * time.Second
	width, _, err := term.GetSize(int(os.Stderr.Fd()))
	switch {
	case progress.Stage == image.Offline, progress.Stage == image.Notice:
		p.clear()
		say(progress.String())
	case err == nil:
		line := []rune("paddock: " + printable.String(progress.String()))
		if width > 0 {
			line = line[:min(len(line), width-1)]
		}
		fmt.Fprintf(os.Stderr, "\r%s\x1b[K", string(line))
		p.onScreen = true
	case progress.Elapsed-p.lastLine >= lineEvery:
		p.lastLine = progress.Elapsed
		say(progress.String())
	}
}

func (p *pullProgress) say(message string) {
	p.clear()
	say(message)
}

func (p *pullProgress) clear() {
	if p.onScreen {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
		p.onScreen = false
	}
}
