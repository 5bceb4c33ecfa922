/* A plugin for qemu-user 7.2 and a guest with one thread. Whenever the guest asks for the id of its parent process,
 * the plugin logs how many instructions have run since it last asked. */
#include <inttypes.h>
#include <stdio.h>

#define AARCH64_GETPPID 173

/* Debian ships no header for plugins. */
extern size_t qemu_plugin_tb_n_insns(const void *);
extern void qemu_plugin_outs(const char *);
extern void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t));
extern void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, void *));
extern void qemu_plugin_register_vcpu_tb_exec_cb(void *, void (*)(unsigned, void *), int, void *);

const int qemu_plugin_version = 1;

static uint64_t lap;

static void add_length(unsigned core, void *length) { lap += (uintptr_t)length; }

static void watch_block(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, add_length, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void end_lap(uint64_t id, unsigned core, int64_t call) {
    if (call == AARCH64_GETPPID) {
        char line[24];
        snprintf(line, sizeof line, "%" PRIu64 "\n", lap);
        qemu_plugin_outs(line);
        lap = 0;
    }
}

int qemu_plugin_install(uint64_t id, const void *about, int count, char **options) {
    qemu_plugin_register_vcpu_syscall_cb(id, end_lap);
    qemu_plugin_register_vcpu_tb_trans_cb(id, watch_block);
    return 0;
}
