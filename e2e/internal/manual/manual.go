// Package manual reads the README and the pages in docs/, so that tests can run
// exactly what a reader sees.
package manual

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A Page is one Markdown file.
type Page struct {
	Name   string // without its directory or extension
	Path   string
	Prose  string // all that is not in a block
	Blocks []Block
}

// A Manual is every page.
type Manual []Page

// Read reads the manual of the checkout at root.
func Read(root string) (m Manual, err error) {
	paths, err := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	if err != nil {
		return nil, err
	}
	for _, path := range append(paths, filepath.Join(root, "README.md")) {
		page, err := readPage(path)
		if err != nil {
			return nil, err
		}
		m = append(m, page)
	}
	return m, nil
}

func readPage(path string) (Page, error) {
	text, err := os.ReadFile(path)
	page := Page{Name: strings.TrimSuffix(filepath.Base(path), ".md"), Path: path}
	var open *Block
	for i, line := range slices.Collect(strings.Lines(string(text))) {
		language, fence := strings.CutPrefix(strings.TrimSpace(line), "```")
		switch {
		case fence && open == nil:
			open = &Block{Page: page.Name, Line: i + 1, Language: language}
		case fence:
			page.Blocks, open = append(page.Blocks, *open), nil
		case open != nil:
			open.Text += line
		default:
			page.Prose += line
		}
	}
	if open != nil {
		return page, fmt.Errorf("%s is never closed", open)
	}
	return page, err
}

// Page returns the page of that name, which is empty if there is none.
func (m Manual) Page(name string) Page {
	if i := slices.IndexFunc(m, func(p Page) bool { return p.Name == name }); i >= 0 {
		return m[i]
	}
	return Page{}
}

// Find returns the one block of a page that has the phrase.
func (m Manual) Find(page, phrase string) (Block, error) {
	found := slices.DeleteFunc(slices.Clone(m.Page(page).Blocks), func(b Block) bool { return !strings.Contains(b.Text, phrase) })
	if len(found) != 1 {
		return Block{}, fmt.Errorf("%d blocks of %s.md have %q, and one should", len(found), page, phrase)
	}
	return found[0], nil
}
