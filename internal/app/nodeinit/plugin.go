package nodeinit

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/doctor"
)

// installPlugin links this program into Nomad's plugin directory, and writes its block.
func (s *setup) installPlugin() error {
	dir, newDir := s.pluginDirInUse(), ""
	switch {
	case dir == "" && s.nomad.pluginFile != "":
		return fmt.Errorf("%s sets neither data_dir nor plugin_dir; add plugin_dir = %q to %s", s.NomadConfig, cmp.Or(s.PluginDir, DefaultPluginDir), s.nomad.pluginFile)
	case dir == "":
		newDir = cmp.Or(s.PluginDir, DefaultPluginDir)
		dir = newDir
	case s.PluginDir != "" && s.PluginDir != filepath.Clean(dir):
		return fmt.Errorf("its plugins are in %s, and it has only one such directory; leave out --plugin-dir", dir)
	}
	if err := s.linkPlugin(filepath.Join(dir, "paddock")); err != nil {
		return err
	}
	if s.nomad.pluginFile != "" {
		s.note(doctor.OK, "Nomad", "kept %s", s.nomad.pluginFile)
		return nil
	}

	path := filepath.Join(s.NomadConfig, "paddock.hcl")
	if exists(path) {
		return fmt.Errorf(`%s exists, and has no plugin "paddock" block; rename it`, path)
	}
	text, err := s.plugin.render(newDir)
	if err != nil {
		return err
	}
	if err := s.files.write(path, 0o644, text); err != nil {
		return err
	}
	s.note(doctor.OK, "Nomad", "wrote %s", path)
	written, err := readNomadConfig(s.NomadConfig)
	if err != nil {
		return err
	}
	s.host, err = written.host() // so that the sandboxes are tried with what Nomad will read
	return err
}

// pluginDirInUse returns the directory in which Nomad looks for plugins, or nothing if
// a new paddock.hcl can name another without hiding a plugin.
func (s *setup) pluginDirInUse() string {
	if s.nomad.pluginDir != "" || s.nomad.dataDir == "" {
		return s.nomad.pluginDir
	}
	dir := filepath.Join(s.nomad.dataDir, "plugins") // Nomad's default
	plugins, _ := os.ReadDir(dir)                    // it need not exist
	if len(plugins) == 0 && s.nomad.pluginFile == "" {
		return ""
	}
	return dir
}

func (s *setup) linkPlugin(path string) error {
	program, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program: %w", err)
	}
	if !exists(path) {
		s.note(doctor.OK, "plugin", "linked %s to %s", path, program)
		return s.files.create(path, func() error { return os.Symlink(program, path) })
	}
	theirs, err := os.Stat(path)
	if err != nil {
		return fmt.Errorf("%s is a broken link; remove it: %w", path, err)
	}
	if ours, err := os.Stat(program); err == nil && os.SameFile(ours, theirs) {
		s.note(doctor.OK, "plugin", "kept %s", path)
	} else {
		s.note(doctor.Warn, "plugin", "kept %s, which is not this program and is not checked; to link %s there, remove it and run this again", path, program)
	}
	return nil
}
