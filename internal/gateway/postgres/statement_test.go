package postgres

import (
	"bytes"
	"strings"
	"testing"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
)

// redacted returns a query's statements, or the stand-in of its refusal.
func redacted(sql string) string {
	q, r := read([]byte(sql))
	if r != nil {
		return r.standIn
	}
	var all []string
	for s := range q.statements {
		all = append(all, string(s.text))
	}
	return strings.Join(all, " ;; ")
}

var queries = map[string]string{
	`select 'secret', 'it''s secret', '', N'secret'`:        "select ?, ?, ?, ?",
	`select E'\'secret', e'secret\\', E'\047 secret'`:       "select ?, ?, ?",
	`select U&'secret\0041' UESCAPE '\', B'101', x'1F'`:     "select ? UESCAPE ?, ?, ?",
	`select $$secret'$$, $a$ $$ secret $b$ $a$, $1, a$b$ c`: "select ?, ?, $1, a$b$ c",
	`select 1, -2.5, .5e-10, 7E3, 0x1F, 1_000.5, t1.c2`:     "select ?, -?, ?, ?, ?, ?, t1.c2",
	`select TRUE, false, null, date '2026-01-01'::text`:     "select ?, ?, null, date ?::text",
	"select /* secret /* it's */ secret */ a--secret\r, b":  "select a , b",
	`select a/*/ secret */+--secret`:                        "select a +",
	`select "it's", "a""b" from t where c = 'secret'`:       `select "it's", "a""b" from t where c = ?`,
	"select E'a' -- it's\n\n 'b\\' secret'":                 "select ?",
	"select 'secret;' ;\n; delete  from t; ":                "select ? ;; delete from t",
	`SET app.token TO secret; set a = "secret", secret`:     "SET app.token TO ? ;; set a = ?, ?",
	`alter role me set app.token = secret`:                  "alter role me set app.token = ?",
	`alter database d rename to e`:                          "alter database d rename to e",
	`update t set a = b`:                                    "update t set a = b",
	`alter role me password 'secret'`:                       "alter role me password ?",
	`select 名前[1], 名前||'秘密' from 表`:                         "select 名前[?], 名前||? from 表",
	"-- nothing": "",

	// With standard_conforming_strings on, and then off.
	`select 'C:\', 'secret', 'D:\'`:           "select ?, ?, ?",
	`select 'it\'s secret', 'it\'s secret\\'`: "select ?, ?",
	// In Shift JIS, where the second byte of 表 is a backslash's.
	"select E'\x95\\', 'secret'":            "select ?, ?",
	"select E'\\\x81\x5f'; drop table t--'": "select ? ;; drop table t",

	`select 'O'secret'`:    malformedQuery.standIn,
	`select $a$ secret $$`: malformedQuery.standIn,
	`select /* /* */ 1`:    malformedQuery.standIn,
	`select "a`:            malformedQuery.standIn,
	`select a \ b`:         malformedQuery.standIn,

	`select '\'; drop table t; --'`:          ambiguousQuery.standIn,
	"select E'\x95\\'; drop table t; --'":    ambiguousQuery.standIn,
	"select E'\x81\x5f' secret; --'":         ambiguousQuery.standIn,
	"select 1 \x95|$a$; drop table t; --$a$": ambiguousQuery.standIn,
	`select $é$ a $é$`:                       ambiguousQuery.standIn,
}

func TestStatementsLoseTheirValues(t *testing.T) {
	for sql, want := range queries {
		if got := redacted(sql); got != want {
			t.Errorf("%q is recorded as %q, want %q", sql, got, want)
		}
	}
}

func TestALongStatementHidesNoOther(t *testing.T) {
	got := redacted("select " + strings.Repeat("a,", proto.MaxStatement) + "b; drop table t")
	if first, second, _ := strings.Cut(got, " ;; "); len(first) != proto.MaxStatement || second != "drop table t" {
		t.Errorf("recorded %d bytes, and then %q", len(first), second)
	}
}

func TestWhatMayAlterARole(t *testing.T) {
	for sql, want := range map[string]bool{
		`ALTER ROLE CURRENT_USER PASSWORD 'x'`:            true,
		"select 1;/**/alter--\nUsEr me set a = 1":         true,
		`alter group me rename to you`:                    true,
		`do $$ begin execute 'alter'||' role me'; end $$`: true,
		`do'begin end'`: true,
		`create function pg_temp.f() returns int return 1`:     true,
		`CREATE OR REPLACE PROCEDURE p() AS ''`:                true,
		`select 'alter role', "do" from function`:              false,
		`insert into t values (1) on conflict do nothing`:      false,
		`alter table role add "user" text; create table f()`:   false,
		`create or replace view function as select 1 -- ; do `: false,
	} {
		if q, r := read([]byte(sql)); r != nil || q.mayAlterRole() != want {
			t.Errorf("%q: want %v, and no refusal (%v)", sql, want, r)
		}
	}
}

// FuzzQuery also puts a value after any text that is well formed, which must not reach the record.
func FuzzQuery(f *testing.F) {
	for sql := range queries {
		f.Add([]byte(sql))
	}
	f.Fuzz(func(t *testing.T, sql []byte) {
		sql, _, _ = bytes.Cut(sql, []byte{0}) // as its message does
		for s := range readings(sql) {
			end := 0
			for token := range s.tokens {
				if token.start != end || token.end <= end || token.end > len(sql) {
					t.Fatalf("%+v follows %d", token, end)
				}
				end = token.end
			}
		}
		const value = "qzqzqz"
		if _, r := read(sql); r != nil || bytes.Contains(sql, []byte("qz")) {
			return
		}
		if got := redacted(string(sql) + "\n; select '" + value + "'"); strings.Contains(got, value) {
			t.Fatalf("recorded %q", got)
		}
	})
}
