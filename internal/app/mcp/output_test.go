package mcp

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestClipKeepsBothEnds(t *testing.T) {
	head, tail := strings.Repeat("h", maxOutput/2), strings.Repeat("t", maxOutput/2)
	for input, want := range map[string]string{
		head + tail:         head + tail,
		head + "gap" + tail: head + "\n[3 bytes are left out here]\n" + tail,
	} {
		for _, size := range []int{1, 1000, len(input)} {
			var c clipBuffer
			for chunk := range slices.Chunk([]byte(input), size) {
				_, _ = c.Write(chunk)
			}
			if got := c.take(); got != want || c.take() != "" {
				t.Errorf("in writes of %d, %d bytes became %d, want %d and then none", size, len(input), len(got), len(want))
			}
		}
	}
}

func TestMarkerIsFoundHoweverItIsSplit(t *testing.T) {
	const input = "MAR outputMARKER{\"type\": \"end\", \"failed\": true}\n"
	for size := 1; size <= len(input); size++ {
		c := cellWriter{marker: []byte("MARKER"), ends: make(chan bool, 1)}
		for chunk := range slices.Chunk([]byte(input), size) {
			_, _ = c.Write(chunk)
		}
		if got := fmt.Sprint(c.take(), len(c.ends) == 1 && <-c.ends); got != "MAR outputtrue" {
			t.Errorf("in writes of %d, got %q", size, got)
		}
	}
}

func TestAResultsImagesAreBounded(t *testing.T) {
	c := cellWriter{marker: []byte("MARKER")}
	send := func(size int) {
		image := append([]byte("\x89PNG\r\n\x1a\n"), make([]byte, size)...)
		event := fmt.Appendf(nil, "MARKER{\"png\": %q}\n", base64.StdEncoding.EncodeToString(image))
		for chunk := range slices.Chunk(event, 1<<20) {
			_, _ = c.Write(chunk)
		}
	}
	send(maxImage)
	send(maxEvent)
	for range maxImages + 1 {
		send(1)
	}
	if images, text := c.takeImages(), c.take(); len(images) != maxImages || strings.Count(text, "left out") != 3 {
		t.Errorf("got %d images and %.200q", len(images), text)
	}
}
