package console

import (
	"context"
	"fmt"
	"image/color"
	"io"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	uv "github.com/charmbracelet/ultraviolet"
	"github.com/charmbracelet/x/ansi"
	"github.com/charmbracelet/x/vt"
	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
)

// These bound what a workload's output can cost the console.
const (
	scrollback       = 500
	maxRows, maxCols = 200, 400
	outputPerSecond  = 2 << 20
	outputChunk      = 256
	maxCount         = 2000 // of a control sequence that repeats something
	maxCell          = 64   // bytes
)

// An input is one message from the browser: a size, a key, or text that was typed or pasted.
type input struct {
	Rows, Cols       int
	Text, Paste      string
	Key              string // as a KeyboardEvent names it
	Ctrl, Alt, Shift bool
}

func (in input) size() process.Size {
	return process.Size{Rows: uint16(min(max(in.Rows, 2), maxRows)), Cols: uint16(min(max(in.Cols, 10), maxCols))}
}

func (in input) key() (key vt.KeyPressEvent, ok bool) {
	key.Code, ok = map[string]rune{
		"Enter": vt.KeyEnter, "Tab": vt.KeyTab, "Backspace": vt.KeyBackspace, "Escape": vt.KeyEscape, "Delete": vt.KeyDelete, "Insert": vt.KeyInsert,
		"ArrowUp": vt.KeyUp, "ArrowDown": vt.KeyDown, "ArrowLeft": vt.KeyLeft, "ArrowRight": vt.KeyRight,
		"Home": vt.KeyHome, "End": vt.KeyEnd, "PageUp": vt.KeyPgUp, "PageDown": vt.KeyPgDown,
		"F1": vt.KeyF1, "F2": vt.KeyF2, "F3": vt.KeyF3, "F4": vt.KeyF4, "F5": vt.KeyF5, "F6": vt.KeyF6,
		"F7": vt.KeyF7, "F8": vt.KeyF8, "F9": vt.KeyF9, "F10": vt.KeyF10, "F11": vt.KeyF11, "F12": vt.KeyF12,
	}[in.Key]
	if utf8.RuneCountInString(in.Key) == 1 {
		key.Code, ok = []rune(in.Key)[0], true
	} else if in.Shift { // a character has it already
		key.Mod |= vt.ModShift
	}
	if in.Ctrl {
		key.Mod |= vt.ModCtrl
	}
	if in.Alt {
		key.Mod |= vt.ModAlt
	}
	return key, ok
}

// A frame has the lines that have changed, by number. The scrollback comes first.
type frame struct {
	Count int           `json:"count"`
	Lines map[int][]run `json:"lines,omitempty"`
	// Ended is only in the last frame, and says why.
	Ended string `json:"ended,omitempty"`
}

// A run is text of one style.
type run struct {
	Text string `json:"text"`
	style
}

type style struct {
	Color      string `json:"color,omitempty"`
	Background string `json:"background,omitempty"`
	Class      string `json:"class,omitempty"`
}

// A screen emulates a terminal, so that no control sequence of a workload reaches a browser.
type screen struct {
	// typed is the workload's input.
	typed io.Reader
	pace  func(bytes int) error

	mu       sync.Mutex
	emulator *vt.Emulator
	changed  bool
	sent     [][]run
}

// newScreen returns a screen that lasts until ctx ends.
func newScreen(ctx context.Context, size process.Size) *screen {
	e := vt.NewEmulator(int(size.Cols), int(size.Rows))
	e.SetScrollbackSize(scrollback)
	e.RegisterOscHandler(8, func([]byte) bool { return true }) // a link, which each cell would keep
	for _, final := range "bIZSTLM@PX" {
		e.RegisterCsiHandler(int(final), func(params ansi.Params) bool {
			n, _, _ := params.Param(0, 1)
			return n > maxCount
		})
	}
	limiter := rate.NewLimiter(outputPerSecond, outputPerSecond)
	return &screen{emulator: e, changed: true, typed: queueInput(ctx, e), pace: func(n int) error { return limiter.WaitN(ctx, n) }}
}

// queueInput keeps the emulator from waiting for a workload that does not read. What does not fit is dropped.
func queueInput(ctx context.Context, e *vt.Emulator) io.Reader {
	queue := make(chan []byte, 1024)
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() { _, _ = e.Close(), r.Close() })
	go func() {
		defer close(queue)
		for buffer := make([]byte, 4096); ; {
			n, err := e.Read(buffer)
			if err != nil {
				return
			}
			select {
			case queue <- slices.Clone(buffer[:n]):
			default:
			}
		}
	}()
	go func() {
		for data := range queue {
			_, _ = w.Write(data) // which fails only at the end
		}
	}()
	return r
}

// update changes the emulator. If hostile output makes that panic, only this terminal ends.
func (s *screen) update(change func()) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() {
		if failure := recover(); failure != nil {
			err = fmt.Errorf("the terminal cannot show that output: %v", failure)
		}
	}()
	s.changed = true
	change()
	return nil
}

func (s *screen) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, outputChunk) {
		if err := s.pace(len(chunk)); err != nil {
			return 0, err
		}
		if err := s.update(func() { _, _ = s.emulator.Write(chunk) }); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (s *screen) take(in input) error {
	return s.update(func() {
		key, isKey := in.key()
		switch {
		case in.Rows > 0:
			s.resizeLocked(int(in.size().Cols), int(in.size().Rows))
		case isKey:
			s.emulator.SendKey(key)
		case in.Paste != "":
			s.emulator.Paste(strings.ReplaceAll(in.Paste, "\x1b", "")) // which could end the paste early
		default:
			s.emulator.SendText(in.Text)
		}
	})
}

// resizeLocked scrolls the cursor's line into the new size, since the emulator cuts off the bottom.
func (s *screen) resizeLocked(cols, rows int) {
	if below := s.emulator.CursorPosition().Y + 1 - rows; below > 0 && !s.emulator.IsAltScreen() {
		_, _ = s.emulator.WriteString(ansi.ScrollUp(below))
	}
	s.emulator.Resize(cols, rows)
}

func (s *screen) nextFrame() (next frame, changed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.changed {
		return frame{}, false
	}
	e := s.emulator
	var lines [][]run
	if !e.IsAltScreen() {
		for _, line := range e.Scrollback().Lines() {
			lines = append(lines, runsOf(len(line), line.At, -1))
		}
	}
	for y := range e.Height() {
		cursor := -1
		if at := e.CursorPosition(); at.Y == y && !e.CursorHidden() {
			cursor = at.X
		}
		lines = append(lines, runsOf(e.Width(), func(x int) *uv.Cell { return e.CellAt(x, y) }, cursor))
	}
	next = frame{Count: len(lines), Lines: map[int][]run{}}
	for i, line := range lines {
		if i >= len(s.sent) || !slices.Equal(line, s.sent[i]) {
			next.Lines[i] = line
		}
	}
	s.sent, s.changed = lines, false
	return next, true
}

// runsOf is never nil.
func runsOf(width int, at func(x int) *uv.Cell, cursor int) []run {
	runs := []run{}
	for x := range width {
		cell := at(x)
		if cell == nil || cell.Width == 0 { // the second half of a wide character
			continue
		}
		next := run{cell.Content, styleOf(cell, x == cursor)}
		if len(next.Text) > maxCell || strings.ContainsFunc(next.Text, isControl) {
			next.Text = string(utf8.RuneError)
		}
		if last := len(runs) - 1; last >= 0 && runs[last].style == next.style && cell.Width == 1 {
			runs[last].Text += next.Text
		} else {
			runs = append(runs, next)
		}
	}
	if last := len(runs) - 1; last >= 0 && runs[last].style == (style{}) {
		runs[last].Text = strings.TrimRight(runs[last].Text, " ")
	}
	return runs
}

func isControl(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) }

func styleOf(cell *uv.Cell, isCursor bool) style {
	s := style{Color: cssColor(cell.Style.Fg), Background: cssColor(cell.Style.Bg)}
	add := func(class string, applies bool) {
		if applies {
			s.Class += class + " "
		}
	}
	if cell.Style.Attrs&uv.AttrReverse != 0 {
		s.Color, s.Background, s.Class = s.Background, s.Color, "reverse "
	}
	add("bold", cell.Style.Attrs&uv.AttrBold != 0)
	add("faint", cell.Style.Attrs&uv.AttrFaint != 0)
	add("italic", cell.Style.Attrs&uv.AttrItalic != 0)
	add("underline", cell.Style.Underline != 0)
	add("double", cell.Width > 1)
	add("cursor", isCursor)
	return s
}

func cssColor(c color.Color) string {
	switch c := c.(type) {
	case nil:
		return ""
	case ansi.BasicColor:
		return fmt.Sprintf("var(--ansi%d)", c%8)
	}
	r, g, b, _ := c.RGBA()
	return fmt.Sprintf("#%02x%02x%02x", r>>8, g>>8, b>>8)
}
