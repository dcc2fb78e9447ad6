package batch

import (
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An identity tells whether something that has variables is the same as before.
type identity struct {
	// digest leaves out the values of variables that may be secret, since anybody can test a
	// guess against it. fingerprint covers those, and is empty if there are none.
	digest, fingerprint string
	// wholeDigest covers them too. It is never stored, but what the first release stored has it.
	wholeDigest string
}

// identifySettings identifies what all trials of a batch share. It takes the variables from the member "env".
func identifySettings(settings any) identity {
	members, _ := settings.(map[string]any)
	env, _ := members["env"].(map[string]string)
	return identify(settingsDigest(settings), env, func(withheld map[string]string) string {
		members = maps.Clone(members)
		members["env"] = withheld
		return settingsDigest(members)
	})
}

// identifyTask identifies what a task does. Its labels are left out.
func identifyTask(task trial.Task) identity {
	task.Labels = nil
	return identify(hashOf(encode(task)).String(), task.Env, func(withheld map[string]string) string {
		task.Env = withheld
		return hashOf(encode(task)).String()
	})
}

// identify calls digestWith for the digest with other values in place of env's, if any may be secret.
func identify(wholeDigest string, env map[string]string, digestWith func(map[string]string) string) identity {
	id := identity{digest: wholeDigest, wholeDigest: wholeDigest}
	harmless := plan.Plan{Env: env}.HarmlessEnv()
	if len(harmless) == len(env) {
		return id
	}
	withheld := map[string]string{}
	for name := range env {
		withheld[name] = "withheld"
	}
	maps.Copy(withheld, harmless)
	id.digest = digestWith(withheld)
	if key, err := userKey(); err == nil { // a user with no home can still run a batch
		id.fingerprint = key.Fingerprint(wholeDigest)
	}
	return id
}

// userKey returns a key of the user's own, since a batch may be run far from any node's.
func userKey() (record.Key, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return record.Key{}, fmt.Errorf("find the user's key: %w", err)
	}
	return record.LoadKey(filepath.Join(dir, "paddock", "batch.key"))
}

// budgetSecret returns the secret of a batch's claim to its account. That is the same in each of a
// user's runs, and the batch's directory does not reveal it.
func budgetSecret(batchID string) string {
	key, err := userKey()
	if err != nil { // each run then has a new account, which starts at the tokens of the results
		return rand.Text()
	}
	return key.Fingerprint("budget", batchID)
}

// matches reports whether a stored digest and fingerprint are of the same thing, as far as this user's key can tell.
func (id identity) matches(digest, fingerprint string) bool {
	valuesDiffer := fingerprint != id.fingerprint && record.Comparable(fingerprint, id.fingerprint)
	return digest == id.wholeDigest || digest == id.digest && !valuesDiffer
}
