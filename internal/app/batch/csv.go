package batch

import (
	"bufio"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"
)

// findHeader returns the first line that has a column named id, and what separates
// its columns. A spreadsheet may have put a title above it.
func findHeader(head string) (line, offset int, comma rune, ok bool) {
	for text := range strings.Lines(head) {
		line++
		for _, comma := range ",;\t|" {
			cells, _ := newCSV(strings.NewReader(text), comma).Read()
			if slices.ContainsFunc(cells, func(cell string) bool { return fieldName(cell) == "id" }) {
				return line, offset, comma, true
			}
		}
		offset += len(text)
	}
	return 0, 0, 0, false
}

func newCSV(r io.Reader, comma rune) *csv.Reader {
	table := csv.NewReader(r)
	table.Comma, table.FieldsPerRecord, table.TrimLeadingSpace = comma, -1, comma != '\t'
	return table
}

func csvRows(r *bufio.Reader, head string) iter.Seq[row] {
	headerLine, offset, comma, ok := findHeader(head)
	if !ok {
		return only(row{line: 1, err: errors.New("this is neither JSON Lines nor CSV with a header that has an id column")})
	}
	return func(yield func(row) bool) {
		_, _ = r.Discard(offset) // it has been peeked at
		bounded := &io.LimitedReader{R: r}
		table := newCSV(bounded, comma)
		var header []string
		for {
			bounded.N = 2 * int64(maxTask) // or a quote that is never closed would take in the whole file
			cells, err := table.Read()
			if bad, ok := errors.AsType[*csv.ParseError](err); ok {
				next := row{line: headerLine - 1 + bad.StartLine, err: fmt.Errorf(`%w: put a cell that has quotes inside quotes, and double its own, as in "say ""hi"""`, bad.Err)}
				if bounded.N == 0 {
					next.err = fmt.Errorf("a quote is never closed, or %w", errTooLong)
				}
				if !yield(next) || bounded.N == 0 {
					return
				}
				continue
			} else if err != nil {
				if !errors.Is(err, io.EOF) {
					yield(row{line: headerLine, err: err})
				}
				return
			}
			line, _ := table.FieldPos(0)
			next := row{line: headerLine - 1 + line}
			switch {
			case bounded.N == 0:
				next.err = errTooLong
				yield(next)
				return
			case header == nil:
				if header, next.err = cells, checkHeader(cells); next.err != nil {
					yield(next)
					return
				}
			case !isBlank(cells) && !slices.Equal(cells, header):
				if next.fields, next.err = objectOf(header, cells); !yield(next) {
					return
				}
			}
		}
	}
}

// isBlank counts the fence of a block of Markdown as nothing, too.
func isBlank(cells []string) bool {
	text := strings.TrimSpace(strings.Join(cells, ""))
	return text == "" || text == "```"
}

// columnPath returns where in a task a column's cells go.
func columnPath(column string) []string {
	group, name, nested := strings.Cut(strings.TrimSpace(column), ".")
	switch group = fieldName(group); {
	case !nested && slices.Contains(limitNames, group):
		return []string{"limits", group}
	case !nested:
		return []string{group}
	case group == "label" || group == "labels":
		return []string{"labels", strings.ToLower(name)}
	case group == "file" || group == "files":
		return []string{"files", name}
	case group == "env":
		return []string{group, name}
	}
	return []string{group, fieldName(name)}
}

func checkHeader(header []string) error {
	seen := map[string]bool{}
	for _, column := range header {
		path := columnPath(column)
		name := strings.Join(path, ".")
		switch {
		case !utf8.ValidString(column):
			return errNotUTF8
		case name == "":
			continue
		case !slices.Contains(taskFields, path[0]):
			return fmt.Errorf("the column %q is unknown: use %s; or for data of your own, env.NAME, file.PATH or label.NAME", column, strings.Join(taskFields, ", "))
		case seen[name]:
			return fmt.Errorf("the column %q is there twice", column)
		}
		seen[name] = true
	}
	return nil
}

// objectOf returns the line of JSON that means the same as a row of cells.
func objectOf(header, cells []string) (object, error) {
	fields := object{}
	for i, cell := range cells {
		switch {
		case strings.TrimSpace(cell) == "":
			continue
		case !utf8.ValidString(cell):
			return nil, errNotUTF8
		case i >= len(header) || strings.TrimSpace(header[i]) == "":
			return nil, fmt.Errorf("cell %d has no column in the header: put a cell that holds the separator inside quotes", i+1)
		}
		path := columnPath(header[i])
		value, err := cellValue(path, cell)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", header[i], err)
		}
		group, isGroup := fields[path[0]].(object)
		switch _, taken := fields[path[0]]; {
		case !taken && len(path) == 1:
			fields[path[0]] = value
		case !taken:
			fields[path[0]] = object{path[1]: value}
		case isGroup && len(path) == 2:
			group[path[1]] = value
		default:
			return nil, fmt.Errorf("%s is given both whole and in parts", path[0])
		}
	}
	return fields, nil
}

// cellValue reads a cell as JSON if it looks like that, in a column that is not plain text.
func cellValue(path []string, cell string) (value any, err error) {
	if len(path) == 2 && path[0] == "files" {
		return cell, nil
	}
	cell = strings.TrimSpace(cell)
	// A shell's line may start with a bracket or a brace too, but not with a quote next.
	isJSON := strings.ContainsAny(cell[:1], "[{") && (json.Valid([]byte(cell)) || strings.HasPrefix(cell[1:], `"`))
	if isText := path[0] == "id" || len(path) == 2 && (path[0] == "env" || path[0] == "labels"); isText || !isJSON {
		return cell, nil
	}
	err = decodeJSON([]byte(cell), &value)
	return value, err
}
