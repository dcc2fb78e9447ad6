package nodeinit

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/go-viper/mapstructure/v2"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/hcl"

	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// A nomadConfig is what an agent's configuration says about plugins.
type nomadConfig struct {
	dataDir, pluginDir string
	isClient           bool
	// pluginFile is the file whose block for Paddock applies, if any, and plugin its settings.
	pluginFile string
	plugin     settings
	config     body // the same settings, with their types and nesting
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
	// Nomad matches these names in any case.
	top := body{}
	for name, value := range file {
		top[strings.ToLower(name)] = value
	}
	for _, client := range blocks(top, "client") {
		enabled, _ := strconv.ParseBool(fmt.Sprint(client["enabled"]))
		c.isClient = c.isClient || enabled
	}
	for name, field := range map[string]*string{"data_dir": &c.dataDir, "plugin_dir": &c.pluginDir} {
		value, _ := top[name].(string)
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
	config := join(blocks(file, "plugin", "paddock", "config"))
	if len(config) > 0 || c.pluginFile == "" {
		c.pluginFile, c.plugin, c.config = path, settings{}, config
		c.plugin.add("", config)
	}
	return nil
}

// join makes one body of a block's parts, at every depth. HCL gives each block as a list,
// and may split one that is written in JSON.
func join(parts []body) body {
	joined, children := body{}, map[string][]body{}
	for _, part := range parts {
		for name, value := range part {
			if child, ok := value.([]body); ok {
				children[name] = append(children[name], child...)
			} else if name != "//" { // a comment in JSON
				joined[name] = value
			}
		}
	}
	for name, child := range children {
		joined[name] = join(child)
	}
	return joined
}

// host returns the machine that Paddock's block describes. It fails for a block that the
// plugin would refuse, since the Nomad agent would then not start.
func (c nomadConfig) host() (sandbox.Host, error) {
	var config service.Config
	var decoded mapstructure.Metadata
	decoder, err := mapstructure.NewDecoder(&mapstructure.DecoderConfig{
		Result: &config, Metadata: &decoded, TagName: "hcl", WeaklyTypedInput: true,
		MatchName: func(key, field string) bool { return key == field },
	})
	if err != nil {
		return sandbox.Host{}, fmt.Errorf("make a decoder: %w", err)
	}
	const refused = "the agent would not start with Paddock's block in %s: %w"
	if err := decoder.Decode(c.config); err != nil {
		return sandbox.Host{}, fmt.Errorf(refused, c.pluginFile, err)
	}
	if len(decoded.Unused) > 0 {
		return sandbox.Host{}, fmt.Errorf(refused, c.pluginFile, fmt.Errorf("there is no setting %q", slices.Min(decoded.Unused)))
	}
	plugin, err := service.New(config, hclog.NewNullLogger())
	if err != nil {
		return sandbox.Host{}, fmt.Errorf(refused, c.pluginFile, err)
	}
	return plugin.Host, nil
}

func (s settings) add(prefix string, block body) {
	for name, value := range block {
		if child, ok := value.(body); ok {
			s.add(prefix+name+".", child)
		} else {
			s[prefix+name] = fmt.Sprint(value)
		}
	}
}

// checkAgrees refuses settings that Paddock's existing block does not have.
func (c nomadConfig) checkAgrees(asked settings) error {
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(asked)) {
		if asked[key] != "" && filepath.Clean(asked[key]) != filepath.Clean(c.plugin[key]) {
			errs = append(errs, fmt.Errorf("%s configures Paddock already, with %s = %q; to use %q, edit that file", c.pluginFile, key, c.plugin[key], asked[key]))
		}
	}
	return errors.Join(errs...)
}
