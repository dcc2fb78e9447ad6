package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// maxImage is the size of the largest file that is returned as an image.
const maxImage = 2 << 20

var imageTypes = []string{"image/png", "image/jpeg", "image/gif", "image/webp"}

type readArgs struct {
	Path   string `json:"path"             jsonschema:"absolute, or relative to the working directory"`
	Offset int64  `json:"offset,omitempty" jsonschema:"how many bytes to skip"`
}

func (c call) readFile(ctx context.Context, args readArgs) (*mcp.CallToolResult, error) {
	if args.Offset < 0 {
		return nil, errors.New("the offset cannot be negative")
	}
	file, info, err := c.guest.Read(ctx, interact.Path{Path: args.Path}, args.Offset)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxOutput+1))
	if err != nil {
		return nil, err
	}
	if kind := http.DetectContentType(data); args.Offset == 0 && info.Size <= maxImage && slices.Contains(imageTypes, kind) {
		rest, err := io.ReadAll(io.LimitReader(file, maxImage-int64(len(data))))
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.ImageContent{MIMEType: kind, Data: append(data, rest...)}}}, err
	}

	// Notes are blocks of their own, so that the first is the file's content exactly.
	page := firstPage(data)
	result := success(string(page))
	addNote := func(format string, args ...any) {
		result.Content = append(result.Content, &mcp.TextContent{Text: annotate("", format, args...)})
	}
	if len(page) == 0 {
		result.Content = nil
		addNote("nothing to read: the file has %d bytes", info.Size)
	} else if !utf8.Valid(page) || bytes.IndexByte(page, 0) >= 0 {
		page = page[:min(len(page), base64.StdEncoding.DecodedLen(maxOutput))]
		result = success(base64.StdEncoding.EncodeToString(page))
		addNote("that is base64, since the file is not UTF-8 text")
	}
	if len(page) < len(data) {
		addNote("the file has %d bytes: go on with offset %d", info.Size, args.Offset+int64(len(page)))
	}
	return result, nil
}

// firstPage returns as much of data as a result may carry, without splitting a character.
func firstPage(data []byte) []byte {
	end := min(len(data), maxOutput)
	for end < len(data) && end > maxOutput-utf8.UTFMax && !utf8.RuneStart(data[end]) {
		end--
	}
	return data[:end]
}

type writeArgs struct {
	Path    string `json:"path"             jsonschema:"absolute, or relative to the working directory"`
	Content string `json:"content"          jsonschema:"all of the file"`
	Base64  bool   `json:"base64,omitempty" jsonschema:"whether the content is base64, for a binary file"`
}

func (c call) writeFile(ctx context.Context, args writeArgs) (_ *mcp.CallToolResult, err error) {
	content := []byte(args.Content)
	if args.Base64 {
		content, err = base64.StdEncoding.DecodeString(args.Content)
		if err != nil {
			return nil, fmt.Errorf("nothing was written: %w", err)
		}
	}
	info, err := c.guest.Write(ctx, interact.Path{Path: args.Path}, bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	return success(fmt.Sprintf("Wrote %d bytes to %.4096s", len(content), printable.String(info.Path))), nil
}

type listArgs struct {
	Path  string `json:"path,omitempty"  jsonschema:"the directory; by default the working directory"`
	Depth int    `json:"depth,omitempty" jsonschema:"how many levels to list; 1 by default"`
}

func (c call) listFiles(ctx context.Context, args listArgs) (*mcp.CallToolResult, error) {
	files, err := c.guest.List(ctx, interact.Path{Path: args.Path}, max(1, args.Depth))
	if err != nil {
		return nil, err
	}
	var listing clipBuffer
	for _, f := range files {
		name := f.Path
		if f.Target != "" {
			name += " -> " + f.Target
		}
		fmt.Fprintf(&listing, "%s %9d %s\n", f.Mode, f.Size, printable.String(name))
	}
	text := listing.take()
	return success(cmp.Or(text, "[the directory is empty]")), nil
}
