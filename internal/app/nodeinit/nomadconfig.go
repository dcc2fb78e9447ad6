package nodeinit

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl"
)

// A nomadConfig is what an agent's configuration says about plugins.
type nomadConfig struct {
	dataDir, pluginDir string
	// pluginFile is the file whose block for Paddock applies, if any, and plugin its settings.
	pluginFile string
	plugin     settings
}

// readNomadConfig reads a directory as Nomad does: with version 1 of HCL, in the order of
// the files' names, and with a later value in place of an earlier one.
func readNomadConfig(dir string) (nomadConfig, error) {
	c := nomadConfig{plugin: settings{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return c, err
	}
	for _, entry := range entries {
		name := entry.Name()
		if ext := filepath.Ext(name); entry.IsDir() || ext != ".hcl" && ext != ".json" || strings.HasPrefix(name, ".#") {
			continue
		}
		if err := c.merge(filepath.Join(dir, name)); err != nil {
			return c, err
		}
	}
	return c, nil
}

// A body is the content of a file or a block.
type body = map[string]any

// blocks returns the blocks that are reached through each of the names in turn.
func blocks(parent body, names ...string) (found []body) {
	if len(names) == 0 {
		return []body{parent}
	}
	children, _ := parent[names[0]].([]body)
	for _, child := range children {
		found = append(found, blocks(child, names[1:]...)...)
	}
	return found
}

func (c *nomadConfig) merge(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file body
	if err := hcl.Unmarshal(text, &file); err != nil {
		return fmt.Errorf("parse %s: %w", path, err)
	}
	for name, field := range map[string]*string{"data_dir": &c.dataDir, "plugin_dir": &c.pluginDir} {
		value, _ := file[name].(string)
		if value == "" {
			continue
		}
		if !filepath.IsAbs(value) {
			return fmt.Errorf("%s: Nomad needs %s to be an absolute path", path, name)
		}
		*field = value
	}
	if len(blocks(file, "plugin", "paddock")) == 0 {
		return nil
	}
	// Nomad does not merge two config blocks: the later one applies, unless it is empty.
	found := settings{}
	for _, config := range blocks(file, "plugin", "paddock", "config") {
		found.add("", config)
	}
	if len(found) > 0 || c.pluginFile == "" {
		c.pluginFile, c.plugin = path, found
	}
	return nil
}

func (s settings) add(prefix string, block body) {
	for name, value := range block {
		children := blocks(block, name)
		if children == nil {
			s[prefix+name] = fmt.Sprint(value)
		}
		for _, child := range children {
			s.add(prefix+name+".", child)
		}
	}
}

// checkAgrees refuses settings that Paddock's existing block does not have.
func (c nomadConfig) checkAgrees(asked settings) error {
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(asked)) {
		if asked[key] != "" && asked[key] != c.plugin[key] {
			errs = append(errs, fmt.Errorf("%s configures Paddock already, with %s = %q; to use %q, edit that file", c.pluginFile, key, c.plugin[key], asked[key]))
		}
	}
	return errors.Join(errs...)
}
